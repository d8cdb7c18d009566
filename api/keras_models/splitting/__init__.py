"""`memory_limit`: runs a Keras model's steps on parts of each batch, one after the other."""

from castwise.keras_models.splitting.step import Settings, check_can_split, limit_memory

__all__ = ["Settings", "check_can_split", "limit_memory"]
