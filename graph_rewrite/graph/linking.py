"""Puts rewritten bodies together again. A function that has changed becomes a clone, which its callers name.

The originals stay: tf.data or another graph may call them, and XLA caches by function name.
"""

from __future__ import annotations

import hashlib
from typing import Mapping

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from . import functions, view
from .body import Body

_CLONE = "_castwise_"


def original_name(name: str) -> str:
    """The function that a clone was made from; any other name as it is."""
    return name.rpartition(_CLONE)[0] or name


class Linked:
    """`nodes` are the main body's, or None if nothing has changed. `clones` lists callees first."""

    def __init__(self, main: Body) -> None:
        self.clones: list[FunctionDef] = []
        # Of every function, the clones included.
        self.signatures = dict(main.signatures)
        self._names: dict[Body, str] = {}
        self.nodes = self._nodes(main)

    def _nodes(self, body: Body) -> list[NodeDef] | None:
        renamed = {}
        for call, callees in body.callees.items():
            names = {name: self._name(callee) for name, callee in callees.items()}
            if any(old != new for old, new in names.items()):
                renamed[call.name] = names
        if not renamed:
            return None if body.graph is body.given else body.graph.protos
        nodes = [view.copy(proto) if proto.name in renamed else proto for proto in body.graph.protos]
        for proto in (proto for proto in nodes if proto.name in renamed):
            _redirect(proto, renamed[proto.name])
        return nodes

    def _name(self, callee: Body) -> str:
        if callee not in self._names:
            nodes = self._nodes(callee)
            self._names[callee] = callee.name if nodes is None else self._add_clone(nodes, callee.function)
        return self._names[callee]

    def _add_clone(self, nodes: list[NodeDef], original: FunctionDef) -> str:
        clone = functions.from_nodes(nodes, original, self.signatures)
        _name_by_content(clone)
        if clone.signature.name not in self.signatures:
            self.signatures[clone.signature.name] = clone.signature
            self.clones.append(clone)
        return str(clone.signature.name)


def renamed_where_changed(
    main: str, library: Mapping[str, FunctionDef], current: Mapping[str, FunctionDef]
) -> list[FunctionDef]:
    """Clones of `main` and of all that it calls, where that differs from `current`. Callees come first."""
    names: dict[str, str] = {}
    clones: list[FunctionDef] = []

    def visit(name: str) -> None:
        names[name] = name
        clone = FunctionDef()
        clone.CopyFrom(library[name])
        for node in clone.node_def:
            for callee in functions.named_by(node):
                if callee in library and callee not in names:
                    visit(callee)
            _redirect(node, names)
        if clone != current.get(name):
            names[name] = _name_by_content(clone)
            clones.append(clone)

    visit(main)
    return clones


def _name_by_content(clone: FunctionDef) -> str:
    # Grappler would swap a function with these attributes for another float32 implementation.
    for key in ("api_implements", "api_preferred_device", "forward_function_name", "backward_function_name"):
        if key in clone.attr:
            del clone.attr[key]
    clone.signature.name += (
        _CLONE + hashlib.sha256(clone.SerializeToString(deterministic=True)).hexdigest()[:8]
    )
    return str(clone.signature.name)


def _redirect(call: NodeDef, names: Mapping[str, str]) -> None:
    call.op = names.get(call.op, call.op)
    for reference in functions.references(call):
        reference.name = names.get(reference.name, reference.name)
