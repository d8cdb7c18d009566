"""Fills in the static shape of every tensor of a graph. A variable's handle gets the variable's shape."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from tensorflow.core.framework import graph_pb2, types_pb2
from tensorflow.core.framework.function_pb2 import FunctionDef

from castwise.base import notices
from castwise.base.tf import Shape, internals

from . import functions, opinfo
from .view import Graph, Names, Node, Tensor, is_back_edge
from .walk import consumers, reachable

# Larger constants are weights: their values say nothing about shapes, and are slow to copy.
_LARGEST_USEFUL_CONSTANT = 4096
_PASS_HANDLES = opinfo.CONTROL_FLOW | {"Identity"}
_TYPED_USES = ("ReadVariableOp", "ResourceGather", "AssignVariableOp", "AssignAddVariableOp")


def annotate(
    graph: Graph, arguments: Sequence[Shape], library: Mapping[str, FunctionDef], opaque: Node | None = None
) -> None:
    """TensorFlow looks into every plain call but `opaque`, whose results keep the shapes that they have."""
    if not graph.nodes:
        return
    sketch = empty_sketch()
    for node in graph:
        if _is_source(node):
            node.output(0).shape = _declared_shape(node, arguments, node in graph.fed)
            _add_stand_in(sketch, node.name, node.outputs[0])
        elif node is opaque:
            names = Names(graph.by_name)
            inputs = [_add_stand_in(sketch, names.fresh(f"{node.name}/result"), t) for t in node.outputs]
            results = sketch.node.add(name=node.name, op="IdentityN", input=inputs)
            results.attr["T"].list.type.extend(tensor.slot.dtype for tensor in node.outputs)
        else:
            sketch.node.append(node.proto)
    calls = (node.proto for node in graph if node is not opaque)
    sketch.library.function.extend(functions.reachable(calls, library, functions.plainly_called))
    inferred = internals.infer_shapes(sketch)
    if not inferred:
        notices.warn_once(
            "TensorFlow could not infer a graph's shapes, so its FLOP counts, `auto`'s cost model and any "
            "memory_limit lack the sizes that they need"
        )
    for node in graph:
        if _is_source(node):
            continue
        for tensor, shape in zip(node.outputs, inferred.get(node.name, ())):
            tensor.shape = shape if tensor.slot.dtype != types_pb2.DT_RESOURCE else _handle_shape(node)


def empty_sketch() -> graph_pb2.GraphDef:
    """In a graph without a version, a scalar's shape would be read as an unknown one."""
    sketch = graph_pb2.GraphDef()
    sketch.versions.producer = 134
    return sketch


def _is_source(node: Node) -> bool:
    if node.op == "Const":
        return len(node.attr("value").tensor.tensor_content) > _LARGEST_USEFUL_CONSTANT
    return node.op in opinfo.PLACEHOLDERS or node.op in ("_Arg", "VarHandleOp")


def _declared_shape(node: Node, arguments: Sequence[Shape], fed: bool) -> Shape:
    if node.op == "Const":
        return None if fed else internals.shape_of(node.attr("value").tensor.tensor_shape)
    is_handle = node.outputs[0].slot.dtype == types_pb2.DT_RESOURCE
    if node.op != "_Arg":
        shape = internals.shape_of(node.attr("shape").shape)
        # A placeholder for a handle usually declares the handle's own shape, which is a scalar's.
        return None if is_handle and node.op != "VarHandleOp" and shape == () else shape
    if arguments:
        return arguments[node.attr("index").i]
    recorded = node.attr("_handle_shapes" if is_handle else "_output_shapes")
    return internals.shape_of(recorded.list.shape[0]) if recorded and recorded.list.shape else None


def _add_stand_in(sketch: graph_pb2.GraphDef, name: str, output: Tensor) -> str:
    # Grappler forgets the shape of a placeholder or an argument, but believes a variable's.
    is_handle = output.slot.dtype == types_pb2.DT_RESOURCE
    stand_in = sketch.node.add(name=name, op="VarHandleOp" if is_handle else "VariableV2")
    stand_in.attr["dtype"].type = _handle_dtype(output) if is_handle else output.slot.dtype
    write(stand_in.attr["shape"].shape, output.shape)
    return name


def _handle_dtype(handle: Tensor) -> int:
    """Shape inference rejects a read whose type is not the handle's, so ask its consumers."""
    direct = (user for user, _ in handle.uses)
    users = reachable(direct, lambda user: consumers(user) if user.op in _PASS_HANDLES else ())
    return int(
        next((user.attr("dtype").type for user in users if user.op in _TYPED_USES), types_pb2.DT_FLOAT)
    )


def _handle_shape(node: Node) -> Shape:
    if node.op in _PASS_HANDLES:
        return next((tensor.shape for tensor in node.inputs if not is_back_edge(tensor.node)), None)
    return None


def write(proto: Any, shape: Shape) -> None:
    proto.SetInParent()
    proto.unknown_rank = shape is None
    for size in shape or ():
        proto.dim.add(size=max(size, -1))
