"""Buffers, their lifetimes and the order of ops."""
