"""What castwise needs of TensorFlow's private parts, for every release.

Importing this package does not load TensorFlow, though reading `VERSION` or `TF1` does.
"""

import contextlib
from typing import TYPE_CHECKING, Iterator, Optional, Tuple

VERSION: Tuple[int, ...]
TF1: bool

# None for an unknown rank; a negative size for an unknown dimension.
Shape = Optional[Tuple[int, ...]]


class UnsupportedRelease(RuntimeError):
    """A private part of TensorFlow or Keras is not what castwise knows."""


@contextlib.contextmanager
def private_api(feature: str) -> Iterator[None]:
    """Turns a changed private API's error into `UnsupportedRelease`. Also works as a decorator.

    `feature` completes "castwise cannot". No code of the user's may run inside.
    """
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        import tensorflow

        raise UnsupportedRelease(
            f"castwise cannot {feature} on TensorFlow {tensorflow.__version__}, because a private API is "
            f"not as it expects ({type(error).__name__}: {error}). Upgrade castwise, or use a release that "
            "its docs/install.md lists."
        ) from error


# A type checker would take any name for an attribute of this package.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in ("VERSION", "TF1"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import tensorflow

        version = tuple(int(part) for part in tensorflow.__version__.split(".")[:2])
        return version if name == "VERSION" else version < (2,)
