"""The read-only view of a graph."""
