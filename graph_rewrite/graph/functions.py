"""Converts a FunctionDef to graph nodes and back, and finds the functions that a node calls."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, Mapping

from tensorflow.core.framework.attr_value_pb2 import NameAttrList
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from . import walk
from .view import Names, Node, Tensor, copy, split_name

PLAIN_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
CALLS = frozenset(PLAIN_CALLS + BRANCHES + LOOPS)


def to_nodes(function: FunctionDef, signatures: Mapping[str, OpDef]) -> list[NodeDef]:
    """The body in GraphDef form, between an `_Arg` per argument and a `_Retval` per result."""
    signature = function.signature
    body = {proto.name: proto for proto in function.node_def}
    ports: dict[str, list[str]] = {}

    def flat(reference: str) -> list[str]:
        name, _, output = reference.partition(":")
        if not output:
            return [reference]
        if name not in ports:
            ports[name] = _port_names(body[name], signatures)
        if not ports[name]:
            raise ValueError(f"function {signature.name!r} uses the unknown op {body[name].op!r}")
        # A reference without an index stands for a whole list of outputs.
        return [f"{name}:{i}" for i, port in enumerate(ports[name]) if output in (port, port.split(":")[0])]

    nodes = [argument(arg.name, arg.type, i) for i, arg in enumerate(signature.input_arg)]
    for proto in function.node_def:
        node = copy(proto)
        node.input[:] = [name for reference in proto.input for name in flat(reference)]
        nodes.append(node)
    names = Names(node.name for node in nodes)
    for index, arg in enumerate(signature.output_arg):
        nodes.append(
            result(names.fresh(f"{arg.name}_RetVal"), flat(function.ret[arg.name])[0], arg.type, index)
        )
    return nodes


def from_nodes(nodes: Iterable[NodeDef], like: FunctionDef, signatures: Mapping[str, OpDef]) -> FunctionDef:
    """The inverse of `to_nodes`, with the signature and attributes of `like`."""
    function = FunctionDef()
    function.CopyFrom(like)
    del function.node_def[:]
    by_name = {node.name: node for node in nodes}
    ports: dict[str, list[str]] = {}

    def nested(reference: str) -> str:
        name, port = split_name(reference)
        if reference[0] == "^" or by_name[name].op == "_Arg":
            return name
        if name not in ports:
            ports[name] = _port_names(by_name[name], signatures)
        return f"{name}:{ports[name][port]}"

    for node in by_name.values():
        if node.op == "_Retval":
            function.ret[like.signature.output_arg[node.attr["index"].i].name] = nested(node.input[0])
        elif node.op != "_Arg":
            function.node_def.append(node)
            function.node_def[-1].input[:] = [nested(reference) for reference in node.input]
    return function


def argument(name: str, dtype: int, index: int) -> NodeDef:
    return _boundary(NodeDef(name=name, op="_Arg"), dtype, index)


def result(name: str, tensor: str, dtype: int, index: int) -> NodeDef:
    return _boundary(NodeDef(name=name, op="_Retval", input=[tensor]), dtype, index)


def _boundary(node: NodeDef, dtype: int, index: int) -> NodeDef:
    node.attr["T"].type = dtype
    node.attr["index"].i = index
    return node


def _port_names(proto: NodeDef, signatures: Mapping[str, OpDef]) -> list[str]:
    node = Node(proto, signatures)
    names = []
    for arg in node.definition.output_arg if node.definition else ():
        count = 1
        if arg.number_attr:
            count = node.attr(arg.number_attr).i
        elif arg.type_list_attr:
            count = len(node.attr(arg.type_list_attr).list.type)
        names += [f"{arg.name}:{index}" for index in range(count)]
    return names


def references(proto: NodeDef) -> Iterator[NameAttrList]:
    """The node's function-valued attributes, which the caller may rename in place."""
    for key in sorted(proto.attr):
        value = proto.attr[key]
        if value.HasField("func"):
            yield value.func
        elif value.HasField("list"):
            yield from value.list.func


def named_by(proto: NodeDef) -> list[str]:
    """The names that may be those of functions."""
    return [proto.op, *(reference.name for reference in references(proto))]


def plainly_called(proto: NodeDef) -> list[str]:
    """Like `named_by`, without branches, loops and the like."""
    return [proto.attr["f"].func.name if proto.op in PLAIN_CALLS else proto.op]


def arguments_of(call: Node) -> list[Tensor]:
    return call.inputs[1:] if call.op in BRANCHES else call.inputs


def returns_from(call: Node, function: str) -> bool:
    """Whether the function's results may be the call's, which those of a loop's condition are not."""
    return call.op not in LOOPS or function == call.attr("body").func.name


def reachable(
    nodes: Iterable[NodeDef],
    library: Mapping[str, FunctionDef],
    callees: Callable[[NodeDef], list[str]] = named_by,
) -> list[FunctionDef]:
    """Every function that the nodes call, directly or not."""

    def called(protos: Iterable[NodeDef]) -> list[str]:
        return [name for proto in protos for name in callees(proto) if name in library]

    names = walk.reachable(called(nodes) if library else (), lambda name: called(library[name].node_def))
    return [library[name] for name in names]


def unchanged_arguments(body: FunctionDef) -> set[int]:
    """The loop variables that a loop's body returns as it got them."""
    identities = {node.name: node.input[0] for node in body.node_def if node.op == "Identity"}
    unchanged = set()
    for index, (given, returned) in enumerate(zip(body.signature.input_arg, body.signature.output_arg)):
        source = body.ret[returned.name].split(":")[0]
        while source in identities:
            source = identities[source].split(":")[0]
        if source == given.name:
            unchanged.add(index)
    return unchanged
