"""Holds the result of `compare`, which pickles name by this path. `castwise.measure` computes it."""
