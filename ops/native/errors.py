"""The one error that building or loading native code raises."""


class BuildError(RuntimeError):
    """A native library could not be built or loaded. The message says what to do."""
