"""Helpers that know nothing of mixed precision. Only `tf` and `keras` import TensorFlow."""
