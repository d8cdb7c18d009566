"""Builds native libraries on the user's machine, and caches them."""
