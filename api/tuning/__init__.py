"""Holds the result of `tune`, which pickles name by this path. `castwise.measure` computes it."""
