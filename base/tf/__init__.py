"""What castwise needs of TensorFlow's private parts, for every release."""

from typing import Optional, Tuple

import tensorflow

VERSION = tuple(int(part) for part in tensorflow.__version__.split(".")[:2])
TF1 = VERSION < (2,)

# None for an unknown rank; a negative size for an unknown dimension.
Shape = Optional[Tuple[int, ...]]
