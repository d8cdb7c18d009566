"""The modes and options. `table` lists them without TensorFlow, so this file imports nothing."""
