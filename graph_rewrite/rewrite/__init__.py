"""The tools with which every stage changes a graph: patterns, the node builder and patches."""
