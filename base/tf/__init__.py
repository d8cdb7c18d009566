"""What castwise needs of TensorFlow's private parts, for every release."""

import contextlib
from typing import Iterator, Optional, Tuple

import tensorflow

VERSION = tuple(int(part) for part in tensorflow.__version__.split(".")[:2])
TF1 = VERSION < (2,)

# None for an unknown rank; a negative size for an unknown dimension.
Shape = Optional[Tuple[int, ...]]


class UnsupportedRelease(RuntimeError):
    """A private part of TensorFlow or Keras is not what castwise knows."""


@contextlib.contextmanager
def private_api(feature: str) -> Iterator[None]:
    """Also a decorator. `feature` completes "castwise cannot". No code of the user's may run inside."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise UnsupportedRelease(
            f"castwise cannot {feature} on TensorFlow {tensorflow.__version__}, because a private API is "
            f"not as it expects ({type(error).__name__}: {error}). Upgrade castwise, or use a release that "
            "its docs/install.md lists."
        ) from error
