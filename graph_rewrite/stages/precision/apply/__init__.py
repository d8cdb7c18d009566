"""A stage of the pass."""
