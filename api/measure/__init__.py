"""Runs copies of a computation on the user's data, for `compare` and `tune`."""
