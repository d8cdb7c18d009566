"""`keep_dtype_scope`."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from castwise.base import notices
from castwise.base.tf import eager_context, internals
from castwise.graph_rewrite.graph import lists
from castwise.graph_rewrite.graph.marks import KEEP_DTYPE


@contextlib.contextmanager
def keep_dtype_scope() -> Iterator[None]:
    """Ops built inside stay in the types that they are written in, as do their matrix gradients.

    Use it where the ops are built: in a graph, a tf.function or a layer's `call`.
    """
    seen_ops = False

    # A graph's attribute scope would miss the branches, loop bodies and functions traced within.
    def stamp(op_type: str, inputs: Any, outputs: Any, is_eager: bool) -> None:
        nonlocal seen_ops
        # Creating a Keras layer's weights runs eager ops, but none that the scope is meant for.
        seen_ops = seen_ops or not is_eager or op_type in lists.ALLOW
        if outputs and not is_eager:
            internals.set_attribute(outputs[0].op, KEEP_DTYPE, AttrValue(i=1))
            # Under a hand-written config entry, the remapper would fuse the op and lose the stamp.
            if op_type in lists.ALLOW:
                internals.set_attribute(outputs[0].op, "_grappler_do_not_remove", AttrValue(b=True))

    stop = eager_context.watch_ops(stamp)
    try:
        yield
    finally:
        stop()
    if not seen_ops:
        notices.warn_once(
            "keep_dtype_scope had no effect, because no graph op was built inside it. A Keras layer "
            "builds its ops when it is called in a step: use the scope in its `call`, or name the layer "
            "in a policy."
        )
