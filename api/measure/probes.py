"""Shows a Python function the floats that each op computes, in branches, loops and functions too."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import functions, opinfo, precision, view
from castwise.graph_rewrite.graph.linking import original_name
from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.graph.view import Graph, Names, Node, Tensor

_OPAQUE = (types_pb2.DT_RESOURCE, types_pb2.DT_VARIANT)


class Site(NamedTuple):
    """An op, the same in the float32 graph and in any rewrite of it."""

    # The names of the calls that lead to it.
    path: str
    function: str
    name: str
    op: str

    @property
    def key(self) -> tuple[str, str]:
        """How a plan knows it."""
        return self.function, self.name


Listener = Callable[[Site, Sequence[np.ndarray], Sequence[np.ndarray]], None]


class Probed:
    """`graph_def` calls `listener(site, results, inputs)` before anything reads a watched op's results.

    The probes work for as long as this object lives.
    """

    def __init__(
        self, graph_def: GraphDef, listener: Listener, watches: Callable[[Site], bool], with_inputs: bool
    ) -> None:
        self._watches = watches
        self._with_inputs = with_inputs
        self._library = {function.signature.name: function for function in graph_def.library.function}
        self._signatures = {name: function.signature for name, function in self._library.items()}
        self._sites: list[tuple[Site, int]] = []
        sites = self._sites

        def dispatch(index: int, *arrays: np.ndarray) -> None:
            site, results = sites[index]
            listener(site, arrays[:results], arrays[results:])

        with tf.Graph().as_default() as self._owner:
            self._token = tf.numpy_function(dispatch, [], []).get_attr("token")
        self.graph_def = GraphDef(library=graph_def.library, versions=graph_def.versions)
        self.graph_def.node.extend(self._body(graph_def.node, "", ()))

    def _body(self, protos: Iterable[NodeDef], path: str, stack: tuple[str, ...]) -> list[NodeDef]:
        graph = Graph(protos, self._signatures)
        names, nodes = Names(graph.by_name), []
        for node in graph:
            proto = view.copy(node.proto)
            nodes.append(proto)
            if "parallel_iterations" in proto.attr:
                proto.attr["parallel_iterations"].i = 1
            if node.op in self._library:
                proto.op = self._callee(node.op, f"{path}{node.name}/", stack)
            elif node.op in functions.CALLS:
                for reference in functions.references(proto):
                    reference.name = self._callee(reference.name, f"{path}{node.name}/", stack)
            elif _shown_results(node):
                function = stack[-1] if stack else ""
                site = Site(path, original_name(function), node.name, node.op)
                nodes += self._probe(node, proto, site, names) if self._watches(site) else []
        return nodes

    def _callee(self, name: str, path: str, stack: tuple[str, ...]) -> str:
        """A copy for this caller alone, so that its values are not mixed up with another's."""
        function = self._library.get(name)
        if function is None or name in stack or function.signature.attr:
            return name
        nodes = self._body(functions.to_nodes(function, self._signatures), path, (*stack, name))
        copy = functions.from_nodes(nodes, function, self._signatures)
        copy.signature.name = f"{name}_probed_{len(self._signatures)}"
        copy.signature.is_stateful = True
        self._signatures[copy.signature.name] = copy.signature
        self.graph_def.library.function.extend([copy])
        return str(copy.signature.name)

    def _probe(self, node: Node, proto: NodeDef, site: Site, names: Names) -> list[NodeDef]:
        """Renames `proto`, and gives its name to an op that hands its results on after the probe."""
        proto.name = names.fresh(f"{node.name}/probed")
        results = _shown_results(node)
        inputs = node.data() if self._with_inputs else []

        # The control input keeps the constant in the op's loop frame.
        index = NodeDef(name=names.fresh(f"{node.name}/site"), op="Const", input=[f"^{proto.name}"])
        index.attr["dtype"].type = index.attr["value"].tensor.dtype = types_pb2.DT_INT32
        index.attr["value"].tensor.int_val.append(len(self._sites))
        self._sites.append((site, len(results)))

        probe = NodeDef(name=names.fresh(f"{node.name}/probe"), op="PyFunc", input=[index.name])
        probe.input.extend([*(f"{proto.name}:{t.port}" for t in results), *(t.name for t in inputs)])
        probe.attr["token"].s = self._token
        probe.attr["Tin"].list.type.extend([types_pb2.DT_INT32, *(t.slot.dtype for t in results + inputs)])
        probe.attr["Tout"].list.SetInParent()

        after = NodeDef(name=node.name, op="IdentityN", device=proto.device)
        after.input.extend([*(f"{proto.name}:{t.port}" for t in node.outputs), f"^{probe.name}"])
        after.attr["T"].list.type.extend(t.slot.dtype for t in node.outputs)
        return [index, probe, after]


def _shown_results(node: Node) -> list[Tensor]:
    is_added_by_rewrite = REWRITTEN in node.proto.attr and node.proto.attr[REWRITTEN].b
    if not node.inputs or node.op in opinfo.CONTROL_FLOW or is_added_by_rewrite:
        return []
    if any(t.slot.is_ref or t.slot.dtype in _OPAQUE for t in (*node.outputs, *node.inputs)):
        return []
    # Their other results are scratch space, which may hold anything.
    outputs = node.outputs[:1] if "BatchNorm" in node.op or "CudnnRNN" in node.op else node.outputs
    return [tensor for tensor in outputs if tensor.slot.dtype in precision.NAME]
