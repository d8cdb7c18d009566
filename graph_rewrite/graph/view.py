"""A read-only view of a list of NodeDefs: typed edges in both directions, in topological order."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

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
        # What is certain, and what a typical run would have: every size, or None if the rank is unknown.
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
    __slots__ = ("controls", "definition", "inputs", "name", "op", "outputs", "proto", "runs", "slots")

    def __init__(self, proto: NodeDef, functions: Mapping[str, OpDef]) -> None:
        self.proto = proto
        self.name: str = proto.name
        self.op: str = proto.op
        self.definition = functions.get(self.op) or internals.op_def(self.op)
        self.inputs: list[Tensor] = []
        self.controls: list[Node] = []
        # How often it is likely to run in one run of its graph.
        self.runs = 1
        inputs, outputs = self._signature(is_function=self.op in functions)
        self.slots = list(inputs)
        self.outputs = [Tensor(self, port, slot) for port, slot in enumerate(outputs)]

    def attr(self, name: str) -> Any:
        """The attribute's AttrValue or its default; None if it has neither."""
        if name in self.proto.attr:
            return self.proto.attr[name]
        for attr in self.definition.attr if self.definition else ():
            if attr.name == name and attr.HasField("default_value"):
                return attr.default_value
        return None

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

    def _signature(self, is_function: bool) -> tuple[list[Slot], list[Slot]]:
        definition = self.definition
        if definition is None:
            return [], []
        # A library function's name means something else in the next graph.
        if is_function:
            return self._slots(definition.input_arg), self._slots(definition.output_arg)
        # Most nodes share their op and types with many others.
        attr = self.proto.attr
        key = (
            self.op,
            *[attr[name].SerializeToString() if name in attr else None for name in _typing(self.op)],
        )
        if key not in _signatures:
            _signatures[key] = self._slots(definition.input_arg), self._slots(definition.output_arg)
        return _signatures[key]

    def _slots(self, arguments: Iterable[OpDef.ArgDef]) -> list[Slot]:
        slots = []
        for argument in arguments:
            dtype, type_attr, is_ref = argument.type, argument.type_attr, argument.is_ref
            if argument.type_list_attr:
                value = self.attr(argument.type_list_attr)
                slots += [
                    Slot(t, argument.type_list_attr, is_ref) for t in (value.list.type if value else ())
                ]
                continue
            if type_attr:
                value = self.attr(type_attr)
                dtype = value.type if value else types_pb2.DT_INVALID
            lowerable = dtype == types_pb2.DT_FLOAT and type_attr in opinfo.TYPE_ATTRIBUTES and not is_ref
            count = self.attr(argument.number_attr) if argument.number_attr else None
            slots += [Slot(dtype, type_attr, is_ref, lowerable)] * (count.i if count else 1)
        return slots

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"


_signatures: dict[tuple, tuple[list[Slot], list[Slot]]] = {}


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
    that nothing reads is taken to be fetched.
    """

    def __init__(
        self,
        protos: Iterable[NodeDef],
        functions: Mapping[str, OpDef],
        feeds: Iterable[str] = (),
        fetches: Iterable[str] | None = (),
    ) -> None:
        self.protos, self._functions = list(protos), functions
        self.by_name: dict[str, Node] = {}
        for proto in self.protos:
            if proto.name in self.by_name:
                raise ValueError(f"the graph has two nodes named {proto.name!r}")
            self.by_name[proto.name] = Node(proto, functions)
        for node in self.by_name.values():
            self._connect(node)
        self.nodes = _sorted(list(self.by_name.values()))
        self.fed = self._find(feeds, "input")
        if fetches is None:
            fetches = (node.name for node in self if not any(tensor.uses for tensor in node.outputs))
        self.fetched = self._find(fetches, "output")

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def with_nodes(self, protos: Iterable[NodeDef]) -> Graph:
        """The graph of other nodes, with the same feeds and fetches."""
        feeds, fetches = ([node.name for node in nodes] for nodes in (self.fed, self.fetched))
        return Graph(protos, self._functions, feeds, fetches)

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

    def _connect(self, node: Node) -> None:
        for text in node.proto.input:
            name, port = split_name(text.lstrip("^"))
            producer = self.by_name.get(name)
            if producer is None:
                raise ValueError(f"node {node.name!r} reads {text!r}, which is not in the graph")
            if text[0] == "^":
                node.controls.append(producer)
            else:
                tensor = producer.output(port)
                tensor.uses.append((node, len(node.inputs)))
                node.inputs.append(tensor)
        node.slots += [_UNKNOWN] * (len(node.inputs) - len(node.slots))


def is_back_edge(producer: Node) -> bool:
    return producer.op in ("NextIteration", "RefNextIteration")


def producers(node: Node) -> list[Node]:
    """What a node waits for in one iteration."""
    return [tensor.node for tensor in node.inputs if not is_back_edge(tensor.node)] + node.controls


def _sorted(nodes: list[Node]) -> list[Node]:
    waiting: dict[Node, int] = {}
    followers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        before = producers(node)
        waiting[node] = len(before)
        for producer in before:
            followers[producer].append(node)
    order = [node for node in nodes if not waiting[node]]
    exits: list[Node] = []
    for done, node in enumerate(order, 1):
        for follower in followers[node]:
            waiting[follower] -= 1
            if not waiting[follower]:
                (exits if follower.op in ("Exit", "RefExit") else order).append(follower)
        if exits and done == len(order):
            order.append(exits.pop())
    if len(order) < len(nodes):
        stuck = next(node for node in nodes if waiting[node])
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
