"""Each of castwise's ops is a composite: it has a decomposition, which does the same in stock ops.

`expand` puts the decompositions in the ops' place wherever a graph goes beyond the reach of their kernels.
A decomposition is ordinary TensorFlow code. It takes the node's attributes and inputs, and gives its outputs.
"""

from __future__ import annotations

import functools
import hashlib
from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import exporting, internals, tracing
from castwise.ops.composites import attention, programs, training

DECOMPOSITIONS: dict[str, Callable[..., Sequence[tf.Tensor]]] = {
    "CastwiseAdam": functools.partial(training.packed_update, training.adam, 4),
    "CastwiseAllFinite": lambda attr, *inputs: [training.all_finite(inputs[:-1], inputs[-1])],
    "CastwiseAttention": attention.forward,
    "CastwiseAttentionGrad": attention.backward,
    "CastwiseFused": programs.run,
    "CastwiseFusedUpdate": programs.run,
    "CastwiseMomentum": training.packed_momentum,
    "CastwiseRound": lambda attr, x: [programs.rounded(x, attr["to"].type)],
    "CastwiseSgd": functools.partial(training.packed_update, training.sgd, 1),
    "CastwiseUnscale": lambda attr, *inputs: tf.nest.flatten(training.unscale(inputs[:-1], inputs[-1])),
}
# The mark of a node that has been rewritten already. Without it, a later pass would lower a decomposition.
_REWRITTEN = "_castwise"


def expand(library: FunctionDefLibrary, nodes: Iterable[NodeDef] = ()) -> bool:
    """Turns each composite in the library, and among a graph's `nodes`, into a call of its decomposition.

    A call keeps the name, device, inputs and outputs of its node. Returns whether there were any.
    """
    composites = [node for node in nodes if node.op in DECOMPOSITIONS]
    for function in library.function:
        found = [node for node in function.node_def if node.op in DECOMPOSITIONS]
        if found:
            _rename_outputs(found, function)
        composites += found
    known = {function.signature.name for function in library.function}
    for node in composites:
        for function in _make_call(node):
            if function.signature.name not in known:
                known.add(function.signature.name)
                library.function.append(function)
    return bool(composites)


@functools.lru_cache(maxsize=None)
def expand_in_exports() -> None:
    """From now on, no export holds a composite. Only a session's own nodes stay in its bare GraphDef."""
    exporting.on_meta_graph(lambda graph_def, _: expand(graph_def.library, graph_def.node))
    exporting.on_graph_def(
        lambda graph, graph_def: expand(graph_def.library, graph_def.node if graph.building_function else ())
    )


def _rename_outputs(composites: Sequence[NodeDef], function: FunctionDef) -> None:
    """A function names a tensor after the op's output, and a call has only one list of them."""
    names = {}
    for node in composites:
        outputs = internals.op_def(node.op).output_arg  # type: ignore[union-attr]
        old = (f"{node.name}:{arg.name}:{i}" for arg in outputs for i in range(len(_types(arg, node))))
        names.update({name: f"{node.name}:output:{port}" for port, name in enumerate(old)})
    for consumer in function.node_def:
        consumer.input[:] = [names.get(name, name) for name in consumer.input]
    for result, name in list(function.ret.items()):
        function.ret[result] = names.get(name, name)


def _types(arg: Any, node: NodeDef) -> list[int]:
    if arg.type_list_attr:
        return list(node.attr[arg.type_list_attr].list.type)
    return [arg.type or node.attr[arg.type_attr].type] * (
        node.attr[arg.number_attr].i if arg.number_attr else 1
    )


def _make_call(node: NodeDef) -> Sequence[FunctionDef]:
    """Changes the node in place, and returns the functions that it now needs."""
    keys = [key for key in node.attr if not key.startswith("_")]
    # `origins` only serves error messages. Without it, a model's layers share their decompositions.
    essence = NodeDef(op=node.op, attr={key: node.attr[key] for key in keys if key != "origins"})
    call, functions = _traced(essence.SerializeToString(deterministic=True))
    node.op = call.op
    for key in keys:
        del node.attr[key]
    for key in ("Tin", "Tout", "f"):
        node.attr[key].CopyFrom(call.attr[key])
    return functions


@functools.lru_cache(maxsize=1024)
def _traced(serialized: bytes) -> tuple[NodeDef, Sequence[FunctionDef]]:
    node = NodeDef.FromString(serialized)
    types = [dtype for arg in internals.op_def(node.op).input_arg for dtype in _types(arg, node)]  # type: ignore[union-attr]

    def decomposition(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return list(DECOMPOSITIONS[node.op](node.attr, *inputs))

    with tf.Graph().as_default() as graph:
        tf.function(decomposition, autograph=False)(*map(tf.compat.v1.placeholder, types))
    graph_def = tracing.graph_def_of(graph)
    call = next(call for call in graph_def.node if call.op.endswith("PartitionedCall"))
    traced_name = call.attr["f"].func.name
    for function in graph_def.library.function:
        for part in function.node_def:
            part.attr[_REWRITTEN].b = True
        if function.signature.name == traced_name:
            # Named as the pass names its clones, by content, so that graphs from two processes can be merged.
            function.signature.ClearField("name")
            digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:8]
            function.signature.name = call.attr["f"].func.name = f"decomposition_castwise_{digest}"
    return call, graph_def.library.function
