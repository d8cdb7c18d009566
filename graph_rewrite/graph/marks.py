"""What a node's attributes say about where it came from."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

# Set on nodes that a pass has already rewritten, so that a later pass leaves them alone.
REWRITTEN = "_castwise"
# Set on the float32 nodes of a function or model that has a mode of its own, which an outer one must respect.
PINNED = "_castwise_claimed"
# Set by `keep_dtype_scope`.
KEEP_DTYPE = "_keep_dtype"


def set_origin(copy: NodeDef, original: str) -> None:
    """Records what a new node is a copy of, in the field that TensorFlow's own passes use."""
    copy.experimental_debug_info.original_node_names.append(original)


def origins(proto: NodeDef) -> list[str]:
    """The names that a copy has had, the latest first."""
    return list(reversed(proto.experimental_debug_info.original_node_names))
