"""What a node's attributes and name say about where it came from."""

import re

# Set on nodes that a pass has settled, so that a later pass leaves them alone.
REWRITTEN = "_castwise"
# Set on the float32 nodes of a function or model that has a mode of its own, which an outer one must respect.
PINNED = "_castwise_claimed"
# Set by `keep_dtype_scope`.
KEEP_DTYPE = "_keep_dtype"
# Matches the name of a gradient's op. Its group is what follows the innermost such scope.
GRADIENT = re.compile(r"(?:.*/)?(?:gradient_tape|gradients(?:_\d+)?)/(.*)")
