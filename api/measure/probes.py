"""Instruments a graph so that Python sees the floats that each op computes, in control flow and calls too."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import functions, opinfo, precision
from castwise.graph_rewrite.graph.linking import original_name
from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.rewrite.builder import Builder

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
        """What identifies it in a plan."""
        return self.function, self.name


Listener = Callable[[Site, Sequence[np.ndarray], Sequence[np.ndarray]], None]


class Probed:
    """A copy of a graph that calls `listener(site, results, inputs)` after each watched op.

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
        build = Builder(Graph(protos, self._signatures))
        for node in build.graph:
            proto = build.edit(node.name)
            if "parallel_iterations" in proto.attr:
                proto.attr["parallel_iterations"].i = 1
            if node.op in self._library:
                proto.op = self._callee(node.op, f"{path}{node.name}/", stack)
            elif node.op in functions.CALLS:
                for reference in functions.references(proto):
                    reference.name = self._callee(reference.name, f"{path}{node.name}/", stack)
            elif _shown_results(node):
                site = Site(path, original_name(stack[-1] if stack else ""), node.name, node.op)
                if self._watches(site):
                    self._probe(build, node, site)
        return build.nodes()

    def _callee(self, name: str, path: str, stack: tuple[str, ...]) -> str:
        """Instruments a copy of the function for this caller alone, and returns the copy's name."""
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

    def _probe(self, build: Builder, node: Node, site: Site) -> None:
        """Renames the node, and gives its name to an op that hands its results on after the probe."""
        probed = build.names.fresh(f"{node.name}/probed")
        build.rename(node.name, probed)
        build.at(node, frame=probed, final=False)
        outputs = [f"{probed}:{tensor.port}" for tensor in node.outputs]
        results, inputs = _shown_results(node), node.data() if self._with_inputs else []
        arguments = [len(self._sites), *(outputs[tensor.port] for tensor in results), *inputs]
        self._sites.append((site, len(results)))
        types = [types_pb2.DT_INT32, *map(build.dtype, results + inputs)]
        probe = build.op("PyFunc", arguments, token=self._token, Tin=types, Tout=[])
        # Python runs on the host, wherever the op does.
        build.edit(probe).device = ""
        build.op("IdentityN", outputs, name=node.name, after=[probe], T=[*map(build.dtype, node.outputs)])


def _shown_results(node: Node) -> list[Tensor]:
    is_added_by_rewrite = REWRITTEN in node.proto.attr and node.proto.attr[REWRITTEN].b
    if not node.inputs or node.op in opinfo.CONTROL_FLOW or is_added_by_rewrite:
        return []
    if any(t.slot.is_ref or t.slot.dtype in _OPAQUE for t in (*node.outputs, *node.inputs)):
        return []
    # Their other results are scratch space, which may hold anything.
    outputs = node.outputs[:1] if "BatchNorm" in node.op or "CudnnRNN" in node.op else node.outputs
    return [tensor for tensor in outputs if tensor.slot.dtype in precision.NAME]
