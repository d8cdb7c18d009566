"""A read-only view of a list of NodeDefs: typed edges in both directions, in topological order."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from castwise.base.spelling import suggestion
from castwise.base.tf import Shape, internals

from . import opinfo


class Slot(NamedTuple):
    """One input or output of a node, as its op's definition describes it."""

    dtype: int
    attribute: str = ""
    is_ref: bool = False
    # True for float32 data whose type follows when the node is lowered.
    lowerable: bool = False


_UNKNOWN = Slot(types_pb2.DT_INVALID)


class Tensor:
    __slots__ = ("guessed", "node", "port", "shape", "shape_hint", "slot", "uses")

    def __init__(self, node: Node, port: int, slot: Slot) -> None:
        self.node = node
        self.port = port
        self.slot = slot
        # The static shape, and that of a typical run, which has every size. None is an unknown rank.
        self.shape: Shape = None
        self.shape_hint: Shape = None
        # Whether `shape_hint` rests on a size that neither the graph nor the user has stated.
        self.guessed = False
        self.uses: list[tuple[Node, int]] = []

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.port}" if self.port else self.node.name

    def __repr__(self) -> str:
        return f"<Tensor {self.name}>"


class Node:
    __slots__ = (
        "controls",
        "definition",
        "inputs",
        "name",
        "op",
        "outputs",
        "parsed",
        "proto",
        "runs",
        "slots",
    )

    def __init__(self, proto: NodeDef, functions: Mapping[str, OpDef], parsed: _Parsed | None = None) -> None:
        self.proto = proto
        self.parsed = parsed or _parse(proto, functions)
        self.name, self.op, self.definition, self.slots, results, _ = self.parsed
        self.inputs: list[Tensor] = []
        self.controls: list[Node] = []
        self.outputs = [Tensor(self, port, slot) for port, slot in enumerate(results)]
        # How often it is likely to run in one run of its graph.
        self.runs = 1

    def attr(self, name: str) -> Any:
        """The attribute's AttrValue or its default; None if it has neither."""
        return _attr(self.proto, self.definition, name)

    def data(self) -> list[Tensor]:
        """The inputs that change type when this node is lowered."""
        return [tensor for tensor, slot in zip(self.inputs, self.slots) if slot.lowerable]

    def results(self) -> list[Tensor]:
        """The outputs that change type when this node is lowered."""
        return [tensor for tensor in self.outputs if tensor.slot.lowerable]

    def output(self, port: int) -> Tensor:
        while len(self.outputs) <= port:
            self.outputs.append(Tensor(self, len(self.outputs), _UNKNOWN))
        return self.outputs[port]

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"


class _Parsed(NamedTuple):
    """What a NodeDef says. Protobuf is slow to read, so the views that share a NodeDef share this too."""

    name: str
    op: str
    definition: OpDef | None
    slots: tuple[Slot, ...]
    results: tuple[Slot, ...]
    # The node and the port of each input. A control dependency has no port.
    sources: Sequence[tuple[str, int | None]]


_signatures: dict[tuple, tuple[tuple[Slot, ...], tuple[Slot, ...]]] = {}


def _parse(proto: NodeDef, functions: Mapping[str, OpDef]) -> _Parsed:
    op, attr = proto.op, proto.attr
    definition = functions.get(op) or internals.op_def(op)
    sources = [(node_name(text), None) if text[0] == "^" else split_name(text) for text in proto.input]
    # A library function's name means something else in the next graph.
    if definition is None or op in functions:
        return _Parsed(proto.name, op, definition, *_signature(proto, definition), sources)
    # Most nodes share their op and types with many others.
    key = (op, *[attr[name].SerializeToString() if name in attr else None for name in _typing(op)])
    if key not in _signatures:
        _signatures[key] = _signature(proto, definition)
    return _Parsed(proto.name, op, definition, *_signatures[key], sources)


def _attr(proto: NodeDef, definition: OpDef | None, name: str) -> Any:
    if name in proto.attr:
        return proto.attr[name]
    for attr in definition.attr if definition else ():
        if attr.name == name and attr.HasField("default_value"):
            return attr.default_value
    return None


def _signature(proto: NodeDef, definition: OpDef | None) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
    def slots(arguments: Iterable[OpDef.ArgDef]) -> Iterator[Slot]:
        for argument in arguments:
            name, is_ref = argument.type_list_attr or argument.type_attr, argument.is_ref
            value = _attr(proto, definition, name)
            if argument.type_list_attr:
                yield from (Slot(dtype, name, is_ref) for dtype in (value.list.type if value else ()))
                continue
            dtype = value.type if value else argument.type
            lowerable = dtype == types_pb2.DT_FLOAT and name in opinfo.TYPE_ATTRIBUTES and not is_ref
            count = _attr(proto, definition, argument.number_attr)
            yield from [Slot(dtype, name, is_ref, lowerable)] * (count.i if count else 1)

    return (
        (tuple(slots(definition.input_arg)), tuple(slots(definition.output_arg))) if definition else ((), ())
    )


@functools.lru_cache(maxsize=None)
def _typing(op: str) -> list[str]:
    """The attributes that decide how many inputs and outputs an op has, and of which types."""
    definition = internals.op_def(op)
    arguments = (*definition.input_arg, *definition.output_arg) if definition else ()
    return sorted(
        {name for a in arguments for name in (a.type_attr, a.type_list_attr, a.number_attr) if name}
    )


def split_name(tensor_name: str) -> tuple[str, int]:
    name, _, port = tensor_name.partition(":")
    return name, int(port) if port.isdigit() else 0


def node_name(reference: str) -> str:
    """The node behind a tensor's name or a control input."""
    return reference.lstrip("^").partition(":")[0]


def colocated_with(proto: NodeDef) -> list[str]:
    """The nodes that this one asks for a place beside. A graph that lacks one of them does not load."""
    groups = proto.attr["_class"].list.s if "_class" in proto.attr else ()
    return [group.decode().partition("@")[2] for group in groups]


def keep_colocation(proto: NodeDef, is_kept: Callable[[str], bool]) -> None:
    if "_class" in proto.attr:
        groups = proto.attr["_class"].list.s
        groups[:] = [group for group, name in zip(groups, colocated_with(proto)) if is_kept(name)]


def copy(proto: NodeDef) -> NodeDef:
    duplicate = NodeDef()
    duplicate.CopyFrom(proto)
    return duplicate


class Graph:
    """Iterates producers before consumers; only a NextIteration comes after its Merge.

    A loop's Exit comes as late as it can, and so after the loop's body. With None for `fetches`, every node
    that nothing reads is taken to be fetched. The protos of `earlier` nodes are not parsed again.
    """

    def __init__(
        self,
        protos: Iterable[NodeDef],
        functions: Mapping[str, OpDef],
        feeds: Iterable[str] = (),
        fetches: Iterable[str] | None = (),
        earlier: Iterable[Node] = (),
    ) -> None:
        self.protos, self._functions = list(protos), functions
        self.by_name: dict[str, Node] = {}
        parsed = {id(node.proto): node.parsed for node in earlier}
        for proto in self.protos:
            node = Node(proto, functions, parsed.get(id(proto)))
            if self.by_name.setdefault(node.name, node) is not node:
                raise ValueError(f"the graph has two nodes named {node.name!r}")
        dependents: dict[Node, list[Node]] = {node: [] for node in self.by_name.values()}
        self.nodes = _sorted({node: self._connect(node, dependents) for node in dependents}, dependents)
        self.fed = self._find(feeds, "input")
        if fetches is None:
            fetches = (node.name for node in self if not any(tensor.uses for tensor in node.outputs))
        self.fetched = self._find(fetches, "output")

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def with_nodes(self, protos: Iterable[NodeDef]) -> Graph:
        """The graph of other nodes, with the same feeds and fetches."""
        feeds, fetches = ([node.name for node in nodes] for nodes in (self.fed, self.fetched))
        return Graph(protos, self._functions, feeds, fetches, self.nodes)

    def tensor(self, name: str) -> Tensor | None:
        node, port = split_name(name)
        return self.by_name[node].output(port) if node in self.by_name else None

    def _find(self, names: Iterable[str], role: str) -> set[Node]:
        nodes = set()
        for text in names:
            name, port = split_name(text.lstrip("^"))
            node = self.by_name.get(name)
            if node is None or (port and node.definition and port >= len(node.outputs)):
                raise ValueError(f"the graph has no {role} named {text!r}{suggestion(name, self.by_name)}")
            nodes.add(node)
        return nodes

    def _connect(self, node: Node, dependents: dict[Node, list[Node]]) -> int:
        """Adds the node's edges, and returns how many of them lie within one iteration."""
        count = 0
        for name, port in node.parsed.sources:
            producer = self.by_name.get(name)
            if producer is None:
                raise ValueError(f"node {node.name!r} reads {name!r}, which is not in the graph")
            if port is None:
                node.controls.append(producer)
            else:
                tensor = producer.output(port)
                tensor.uses.append((node, len(node.inputs)))
                node.inputs.append(tensor)
            if port is None or producer.op not in opinfo.BACK_EDGES:
                dependents[producer].append(node)
                count += 1
        node.slots += (_UNKNOWN,) * (len(node.inputs) - len(node.slots))
        return count


def is_back_edge(producer: Node) -> bool:
    return producer.op in opinfo.BACK_EDGES


def producers(node: Node) -> list[Node]:
    """What a node depends on within one iteration."""
    return [tensor.node for tensor in node.inputs if tensor.node.op not in opinfo.BACK_EDGES] + node.controls


def _sorted(waiting: dict[Node, int], dependents: dict[Node, list[Node]]) -> list[Node]:
    order = [node for node, count in waiting.items() if not count]
    exits: list[Node] = []
    for done, node in enumerate(order, 1):
        for dependent in dependents[node]:
            waiting[dependent] -= 1
            if not waiting[dependent]:
                (exits if dependent.op in opinfo.EXITS else order).append(dependent)
        if exits and done == len(order):
            order.append(exits.pop())
    if len(order) < len(waiting):
        stuck = next(node for node, count in waiting.items() if count)
        raise ValueError(f"node {stuck.name!r} depends on a cycle that is not a while loop")
    return order


class Names:
    """Hands out node names that nothing in a graph has yet."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def fresh(self, wish: str) -> str:
        name, suffix = wish, 0
        while name in self._taken:
            suffix += 1
            name = f"{wish}_{suffix}"
        self._taken.add(name)
        return name
