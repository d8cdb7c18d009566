"""Runs one eager matrix op on 16-bit operands, with the kernel that the pass would give it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.base.tf import TF1, eager_calls, eager_ops
from castwise.base.tf.eager_calls import Call
from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.devices.device import Device
from castwise.graph_rewrite.graph import own_matmul, precision
from castwise.graph_rewrite.graph.view import Node, Slot, Tensor

# TensorFlow keeps a kernel for each name, and a kernel learns whether its weights change.
_MOST_NAMES = 1021


class Weight:
    """What is known of one variable. It lives as long as that one's handle."""

    def __init__(self) -> None:
        self.sites: dict[tuple, Any] = {}
        self._casts: dict[tuple, tuple[tf.Tensor, tf.Tensor]] = {}

    @staticmethod
    def of_handle(handle: Any) -> Weight:
        if not hasattr(handle, "castwise_weight"):
            handle.castwise_weight = Weight()
        return handle.castwise_weight

    @staticmethod
    def of(value: Any) -> Weight | None:
        if isinstance(value, tf.Variable) and hasattr(value, "handle"):
            return Weight.of_handle(value.handle)
        return getattr(value, "castwise_weight", None)

    def cast(self, value: tf.Tensor, dtype: int) -> tf.Tensor:
        """While a value is held, a write to its variable goes to another address."""
        key = (eager_calls.address_of(value), tuple(value.shape.as_list()), dtype)
        if key[0] is None or key not in self._casts:
            self._casts = {key: (value, eager_ops.cast(value, dtype))}
        return self._casts[key][1]


class Kernel(NamedTuple):
    dtype: str
    # For castwise's own op. Without it, the stock one runs: in `dtype`, or emulated in float32.
    form: own_matmul.Form | None = None
    is_emulated: bool = False
    rounds_result: bool = True

    def run(self, call: Call) -> tf.Tensor:
        enum = precision.ENUM[self.dtype]
        if self.form:
            given = call.flat_inputs()
            inputs, packed = [given[index] for index in self.form.order], Weight.of(given[self.form.packed])
            keeps = bool(packed) and not self.form.sums_examples
            attributes = own_matmul.attributes(self.form, str(id(packed) % _MOST_NAMES), DT_FLOAT, keeps)
            attributes["Tin"] = [*map(eager_ops.type_of, inputs)]
            return eager_ops.run(own_matmul.OP, inputs, sum(attributes.items(), ()))[0]

        def narrowed(x: tf.Tensor) -> tf.Tensor:
            if x.dtype != tf.float32:
                return x
            owner = Weight.of(x)
            narrow = owner.cast(x, enum) if owner else eager_ops.cast(x, enum)
            return eager_ops.cast(narrow, DT_FLOAT) if self.is_emulated else narrow

        result = call.mapped(narrowed).run()
        if self.is_emulated and self.rounds_result:
            result = eager_ops.cast(result, enum)
        return result if result.dtype == tf.float32 else eager_ops.cast(result, DT_FLOAT)


def operands(call: Call) -> list[tf.Tensor]:
    """Its inputs, but for the shape of a gradient's result."""
    return [x for x in call.flat_inputs() if not x.dtype.is_integer]


def choose(
    call: Call, dtype: str, device: Device, is_automatic: bool, is_exact: bool, is_stock: bool
) -> Kernel | None:
    """None where `auto` would gain nothing. With `is_exact`, the result is not to be rounded."""
    inputs = call.flat_inputs()
    shapes = tuple(tuple(x.numpy().tolist() if x.dtype.is_integer else x.shape.as_list()) for x in inputs)
    may_be_own = not (TF1 or is_stock or "GPU" in call.device)
    return _chosen(call.op, call.settings, shapes, dtype, device, is_automatic, is_exact, may_be_own)


@functools.lru_cache(maxsize=4096)
def _chosen(
    op: str,
    settings: tuple[Any, ...],
    shapes: tuple[tuple[int, ...], ...],
    dtype: str,
    device: Device,
    is_automatic: bool,
    is_exact: bool,
    may_be_own: bool,
) -> Kernel | None:
    node = Node(eager_calls.node_def(op, settings, len(shapes)), {})
    for slot, shape in zip(node.slots, shapes):
        # An input that is no operand holds the shape of the result.
        tensor = Tensor(node, 0, Slot(slot.dtype))
        described = tensor if slot.lowerable else node.outputs[0]
        described.shape = described.shape_hint = shape
        node.inputs.append(tensor)
    is_fast_cpu = device.kind == "CPU" and dtype in device.fast
    form = own_matmul.form(node, device.has_amx) if may_be_own and is_fast_cpu else None
    if form and bridge.loads(own_matmul.OP):
        return Kernel(dtype, form)
    is_emulated = is_exact or device.emulates(node, dtype, compiled=False)
    return None if is_automatic and is_emulated else Kernel(dtype, None, is_emulated, not is_exact)
