"""Builds each fused attention in a graph of its own, and splices that in."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterable, Sequence

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from castwise.graph_rewrite.graph import opinfo, view, walk
from castwise.graph_rewrite.graph.transposes import untransposed
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.patch import Patch

from . import cudnn_call, spec
from .spec import KEY, QUERY, Cudnn, Step


@dataclasses.dataclass
class Attention(Patch):
    """The attention around the Softmax of this name is fused."""

    dtype: str
    batch: str
    # For each role in MATRICES: the product that reads it, at which input, and its axes.
    operands: tuple[tuple[str, str, int, str], ...]
    # For each role in RESULTS: the product that gives it, and its axes.
    results: tuple[tuple[str, str, str], ...]
    # The products that give the scores and the gradient of the probabilities.
    sources: tuple[str, ...]
    steps: tuple[Step, ...]
    # The ops that want only the shape of a matrix that is gone: which input that is, and its axes.
    measures: tuple[tuple[str, int, str], ...]
    cudnn: Cudnn | None

    def write(self, build: Builder) -> None:
        _Splice(build, self).write()


class _Splice:
    def __init__(self, build: Builder, edit: Attention) -> None:
        self._builder, self._graph, self._edit = build, build.graph, edit
        self._cudnn = edit.cudnn and Cudnn(*edit.cudnn)
        self._steps = [Step(*step) for step in edit.steps]
        # By name, the tensor that each placeholder stands for, and the node that each result replaces.
        self._given: dict[str, Tensor] = {}
        self._replaced: dict[str, Node] = {}
        with tf.Graph().as_default() as self._scratch:
            self._build()
        self._renamed = {op.name: self._new_name(op) for op in self._scratch.get_operations()}

    def _build(self) -> None:
        edit = self._edit
        given = {
            role: self._projected(self._graph.by_name[product].inputs[index], axes)
            for role, product, index, axes in edit.operands
        }
        # Projections leave the heads after the tokens, and the CPU's op can read them there.
        tokens_first = (
            not self._cudnn and bool(edit.batch) and given["q"][1][-2:] == edit.batch[-1] + spec.WIDTH
        )
        wanted = {role: edit.batch + matrix for role, matrix in spec.MATRICES.items()}
        layout = {role: a[:-3] + a[-2] + a[-3] + a[-1] if tokens_first else a for role, a in wanted.items()}
        operands = {role: _arranged(*given[role], layout[role]) for role in given}
        q, k = (tf.gather(tf.shape(operands[r]), list(map(layout[r].index, wanted[r]))) for r in "qk")
        self._shape = tf.concat([tf.broadcast_dynamic_shape(q[:-2], k[:-2]), q[-2:-1], k[-2:-1]], 0)
        steps = [step for step in self._steps if not self._cudnn or self._cudnn.mask == "bias"]
        step_operands = [self._step_operand(step) if step.operand else None for step in steps]
        if self._cudnn:
            results = cudnn_call.attend(self._cudnn, operands, steps, step_operands)
        else:
            results = _attend(operands, steps, step_operands, tokens_first)
        for role, name, axes in edit.results:
            node, full = self._graph.by_name[name], layout[spec.RESULTS[role]]
            lacking = [index for index, axis in enumerate(full) if axis not in axes]
            result = tf.squeeze(results[role], lacking) if lacking else results[role]
            result = _arranged(result, "".join(axis for axis in full if axis in axes), axes)
            result = tf.cast(result, node.outputs[0].slot.dtype)
            # Grappler cancels a Transpose against the program's own only if nothing is between them.
            self._replaced[(result if result.op.type == "Transpose" else tf.identity(result)).op.name] = node
        for name in dict.fromkeys(name for name, _, _ in edit.measures):
            self._measure(
                self._graph.by_name[name], {i: axes for user, i, axes in edit.measures if user == name}
            )

    def _projected(self, tensor: Tensor, axes: str) -> tuple[tf.Tensor, str]:
        """The operand before its transpositions, and its axes there. A later scale moves before them."""
        node, scale = tensor.node, None
        if node.op == "Mul" and not (self._cudnn or node.controls or node in self._graph.fed):
            for factor, other in (node.inputs, node.inputs[::-1]):
                is_number = (
                    factor.node.op == "Const" and not factor.node.attr("value").tensor.tensor_shape.dim
                )
                if is_number and other.node.op == "Transpose":
                    tensor, scale = other, self._placeholder(factor, ())
        tensor, axes = untransposed(tensor, axes, self._must_stay)
        operand = self._operand(tensor, axes)
        return tf.cast(operand if scale is None else operand * scale, self._edit.dtype), axes

    def _must_stay(self, node: Node) -> bool:
        return node.op != "Transpose" or bool(node.controls) or node in self._graph.fed

    def _placeholder(self, tensor: Tensor, shape: Iterable[int] | None) -> tf.Tensor:
        sizes = None if shape is None else [size if size > 0 else None for size in shape]
        stand_in = tf.compat.v1.placeholder(tensor.slot.dtype, sizes)
        self._given[stand_in.op.name] = tensor
        return stand_in

    def _operand(self, tensor: Tensor, axes: str) -> tf.Tensor:
        size_of = {}
        if self._cudnn:
            size_of = dict(zip(self._edit.batch + QUERY + KEY + spec.WIDTH, self._cudnn.sizes))
            size_of[spec.VALUE_WIDTH] = size_of[spec.WIDTH]
        return self._placeholder(tensor, (size_of.get(axis, -1) for axis in axes))

    def _step_operand(self, step: Step) -> tf.Tensor:
        name, port = view.split_name(step.operand)
        operand = self._placeholder(self._graph.by_name[name].outputs[port], step.shape)
        operand = operand if step.op in spec.SELECTIONS else tf.cast(operand, tf.float32)
        return _arranged(
            operand, step.axes[len(step.axes) - len(step.shape) :], self._edit.batch + QUERY + KEY
        )

    def _measure(self, node: Node, axes_of: dict[int, str]) -> None:
        order = self._edit.batch + QUERY + KEY
        shapes = [
            tf.gather(self._shape, list(map(order.index, axes_of[index])))
            if index in axes_of
            else tf.shape(self._placeholder(tensor, None))
            for index, tensor in enumerate(node.inputs)
        ]
        dtype = node.outputs[0].slot.dtype
        if node.op in opinfo.SHAPE_ONLY:
            measure = {"Size": tf.reduce_prod, "Rank": tf.size}.get(node.op, tf.identity)
            results = [tf.cast(measure(shape), dtype) for shape in shapes]
        else:
            results = [tf.fill(shapes[0], tf.constant(float(node.op == "OnesLike"), dtype))]
        result = tf.identity_n(results)[0] if node.op == "ShapeN" else tf.identity(results[0])
        self._replaced[result.op.name] = node

    def _new_name(self, op: tf.Operation) -> str:
        if op.name in self._given:
            return self._given[op.name].name
        if op.name in self._replaced:
            return self._replaced[op.name].name
        return self._builder.fresh(op.name)

    def write(self) -> None:
        build, results = self._builder, set(self._replaced.values())
        # All that follows from the scores and from the gradient of the probabilities goes.
        sources = [self._graph.by_name[name] for name in self._edit.sources]
        removed = dict.fromkeys(walk.reachable(sources, walk.consumers, seen=set(results)))
        for node in removed:
            build.remove(node.name, self._renamed[self._shape.op.name])

        def before(node: Node) -> Iterable[Node]:
            return (tensor.node for tensor in node.inputs if tensor.node in removed)

        # In a loop, a constant needs a control input in the same frame.
        start = build.op("Rank", next(iter(self._given.values())), name=build.fresh("start"))
        for op in (op for op in self._scratch.get_operations() if op.name not in self._given):
            proto = view.copy(op.node_def)
            proto.name = self._renamed[op.name]
            proto.input[:] = [self._reference(tensor) for tensor in op.inputs] or [f"^{start}"]
            if op.name in self._replaced:
                # A result keeps the control inputs of the nodes before it.
                nodes = walk.reachable([self._replaced[op.name]], before)
                proto.input.extend(
                    dict.fromkeys(f"^{other.name}" for node in nodes for other in node.controls)
                )
            build.add(proto)

    def _reference(self, tensor: tf.Tensor) -> str:
        name = self._renamed[tensor.op.name]
        return f"{name}:{tensor.value_index}" if tensor.value_index else name


def _arranged(tensor: tf.Tensor, axes: str, wanted: str) -> tf.Tensor:
    """With the `wanted` axes, of which those that it lacks have the size 1."""
    present = [axis for axis in wanted if axis in axes]
    if present != list(axes):
        tensor = tf.transpose(tensor, list(map(axes.index, present)))
    for index in (index for index, axis in enumerate(wanted) if axis not in axes):
        tensor = tf.expand_dims(tensor, index)
    return tensor


def _attend(
    operands: dict[str, tf.Tensor], steps: Sequence[Step], step_operands: Sequence[Any], tokens_first: bool
) -> dict[str, tf.Tensor]:
    def add(op: str, roles: Sequence[str], results: Sequence[str], last_phase: int) -> dict[str, tf.Tensor]:
        used = [(step, operand) for step, operand in zip(steps, step_operands) if step.phase <= last_phase]
        tensors = [operand for _, operand in used if operand is not None]
        numbers = iter(range(len(tensors)))
        listed = AttrValue.ListValue
        values = {
            "Tsides": listed(type=[operand.dtype.as_datatype_enum for operand in tensors]),
            "steps": listed(s=[step.op.encode() for step, _ in used]),
            "phases": listed(i=[step.phase for step, _ in used]),
            "operands": listed(i=[-1 if operand is None else next(numbers) for _, operand in used]),
            "constants": listed(f=[float(step.constant) for step, _ in used]),
        }
        attributes = {key: AttrValue(list=value) for key, value in values.items()}
        attributes["T"] = AttrValue(type=operands["q"].dtype.as_datatype_enum)
        attributes["tokens_first"] = AttrValue(b=tokens_first)
        inputs = [*(operands[role] for role in roles), *tensors]
        return dict(zip(results, inputs[0].graph.create_op(op, inputs, attrs=attributes).outputs))

    results = add("CastwiseAttention", "qkv", ["out"], spec.PROBABILITIES)
    if "dy" in operands:
        results.update(add("CastwiseAttentionGrad", [*"qkv", "dy"], ["dq", "dk", "dv"], spec.SCORE_GRADIENT))
    return results
