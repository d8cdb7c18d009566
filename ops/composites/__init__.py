"""Each of castwise's ops is a composite: it has a decomposition, which does the same in stock ops.

`expand` puts the decompositions in the ops' place wherever a graph goes beyond the reach of their kernels.
A decomposition is ordinary TensorFlow code. It takes the node's attributes and inputs, and gives its outputs.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import exporting, internals, tracing
from castwise.ops.composites import attention, matmuls, programs, training

DECOMPOSITIONS: dict[str, Callable[..., Sequence[tf.Tensor]]] = {
    "CastwiseAdam": functools.partial(training.packed_update, training.adam, 4),
    "CastwiseAllFinite": lambda attr, *inputs: [training.all_finite(inputs[:-1], inputs[-1])],
    "CastwiseAttention": attention.forward,
    "CastwiseAttentionGrad": attention.backward,
    "CastwiseFused": programs.run,
    "CastwiseFusedUpdate": programs.run,
    "CastwiseMatMul": matmuls.run,
    "CastwiseMomentum": training.packed_momentum,
    "CastwiseRound": lambda attr, x: [programs.rounded(x, attr["to"].type)],
    "CastwiseSgd": functools.partial(training.packed_update, training.sgd, 1),
    "CastwiseUnscale": lambda attr, *inputs: tf.nest.flatten(training.unscale(inputs[:-1], inputs[-1])),
}
# The mark of a node that has been rewritten already. Without it, a later pass would lower a decomposition.
_REWRITTEN = "_castwise"


class _Decomposition(NamedTuple):
    call: NodeDef
    body: FunctionDef
    # The functions that the body calls.
    branches: Sequence[FunctionDef]


def expand(library: FunctionDefLibrary, nodes: Iterable[NodeDef] = ()) -> bool:
    """Replaces each composite in the library, and among a graph's `nodes`. Returns whether there were any."""
    needed: list[FunctionDef] = []
    found = [node for node in nodes if node.op in DECOMPOSITIONS]
    for node in found:
        needed += _make_call(node)
    for function in library.function:
        renamed: dict[str, str] = {}
        composites = [node for node in function.node_def if node.op in DECOMPOSITIONS]
        for node in composites:
            needed += _inline(node, function, renamed)
        for consumer in function.node_def if renamed else ():
            consumer.input[:] = [renamed.get(name, name) for name in consumer.input]
        function.ret.update(
            {result: renamed[name] for result, name in function.ret.items() if name in renamed}
        )
        found += composites
    known = {function.signature.name for function in library.function}
    new = {function.signature.name: function for function in needed if function.signature.name not in known}
    library.function.extend(new.values())
    return bool(found)


@functools.lru_cache(maxsize=None)
def expand_in_exports() -> None:
    """From now on, no export holds a composite. Only a session's own nodes stay in its bare GraphDef."""
    exporting.on_meta_graph(lambda graph_def, _: expand(graph_def.library, graph_def.node))
    exporting.on_graph_def(
        lambda graph, graph_def: expand(graph_def.library, graph_def.node if graph.building_function else ())
    )


def _make_call(node: NodeDef) -> Sequence[FunctionDef]:
    """A graph's tensors are fetched by name, so its node becomes a call. Returns the functions that needs."""
    call, body, branches = _decomposition_of(node)
    node.op = call.op
    for key in [key for key in node.attr if not key.startswith("_")]:
        del node.attr[key]
    for key in ("Tin", "Tout", "f"):
        node.attr[key].CopyFrom(call.attr[key])
    return [*branches, body]


def _inline(node: NodeDef, function: FunctionDef, renamed: dict[str, str]) -> Sequence[FunctionDef]:
    """Adds the decomposition's nodes to the function, and their results to `renamed`. Returns their callees.

    A call would not do: if one of its results is a shape, XLA wants all of its inputs as constants.
    """
    _, body, branches = _decomposition_of(node)
    arguments = {arg.name: name for arg, name in zip(body.signature.input_arg, node.input)}
    controls, prefix = node.input[len(arguments) :], f"{node.name}/decomposed/"

    def outside(name: str) -> str:
        if name.startswith("^"):
            return "^" + outside(name[1:]).partition(":")[0]
        return arguments.get(name, prefix + name)

    for part in body.node_def:
        added = function.node_def.add()
        added.CopyFrom(part)
        added.name, added.device = prefix + part.name, node.device
        added.input[:] = [*map(outside, part.input), *controls]
    results = [body.ret[arg.name] for arg in body.signature.output_arg]
    outputs = (
        f"{node.name}:{arg.name}:{index}"
        for arg in _definition(node).output_arg
        for index in range(len(_types(arg, node)))
    )
    renamed.update(zip(outputs, map(outside, results)))
    # Other nodes, and the function itself, may have a control dependency on it.
    ends = [outside(f"^{name}") for name in (*results, *sorted(body.control_ret.values()))]
    node.CopyFrom(NodeDef(name=node.name, op="NoOp", device=node.device, input=dict.fromkeys(ends)))
    return branches


def _definition(node: NodeDef) -> Any:
    return internals.op_def(node.op)


def _types(arg: Any, node: NodeDef) -> list[int]:
    if arg.type_list_attr:
        return list(node.attr[arg.type_list_attr].list.type)
    return [arg.type or node.attr[arg.type_attr].type] * (
        node.attr[arg.number_attr].i if arg.number_attr else 1
    )


def _decomposition_of(node: NodeDef) -> _Decomposition:
    # `origins` only serves error messages. Without it, a model's layers share their decompositions.
    attr = {key: node.attr[key] for key in node.attr if not key.startswith("_") and key != "origins"}
    return _traced(NodeDef(op=node.op, attr=attr).SerializeToString(deterministic=True))


@functools.lru_cache(maxsize=1024)
def _traced(serialized: bytes) -> _Decomposition:
    node = NodeDef.FromString(serialized)
    types = [dtype for arg in _definition(node).input_arg for dtype in _types(arg, node)]

    def decomposition(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return list(DECOMPOSITIONS[node.op](node.attr, *inputs))

    with tf.Graph().as_default() as graph:
        tf.function(decomposition, autograph=False)(*map(tf.compat.v1.placeholder, types))
    graph_def = tracing.graph_def_of(graph)
    call = next(call for call in graph_def.node if call.op.endswith("PartitionedCall"))
    functions = {function.signature.name: function for function in graph_def.library.function}
    for part in (part for function in functions.values() for part in function.node_def):
        part.attr[_REWRITTEN].b = True
    body = functions.pop(call.attr["f"].func.name)
    return _Decomposition(call, body, list(functions.values()))
