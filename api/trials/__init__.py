"""Runs a copy of a computation on data."""
