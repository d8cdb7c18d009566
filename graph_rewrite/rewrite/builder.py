"""Builds a changed copy of a graph. The nodes that it was given stay as they are."""

from __future__ import annotations

import collections
import functools
from typing import Any, Iterable

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from castwise.base.tf import internals
from castwise.graph_rewrite.graph import marks, view
from castwise.graph_rewrite.graph.view import Graph, Names, Node, Tensor

# For each type of attribute, its field in an AttrValue.
_FIELDS = {"type": "type", "int": "i", "float": "f", "bool": "b", "string": "s", "tensor": "tensor"}


class Builder:
    """Starts with the graph's nodes. `at` says where the next ones go, `op` adds one, and `nodes` ends."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.names = Names(graph.by_name)
        self._nodes = {name: node.proto for name, node in graph.by_name.items()}
        self._constants: dict[tuple, str] = {}
        # The inputs of nodes that have yet to be added.
        self._deferred: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
        # For each removed node, the one that its control dependents wait for instead, if any.
        self._removed: dict[str, str] = {}
        self._prefix, self.device, self._frame, self._is_final = "", "", "", True

    def at(self, node: Node, prefix: str | None = None, frame: str | None = None, final: bool = True) -> None:
        """New nodes now go on the node's device, with names that begin with its own, or with `prefix`.

        A constant has no inputs, so it stays in a loop frame only through a control input: `frame`, which is
        the node itself by default. A later pass leaves `final` nodes alone.
        """
        self._prefix = f"{node.name}/castwise_" if prefix is None else prefix
        self._frame = node.name if frame is None else frame
        self.device, self._is_final = node.proto.device, final

    def op(self, op: str, *operands: Any, name: str = "", after: Iterable[Any] = (), **attrs: Any) -> str:
        """Adds a node and returns its name. With the `name` of an existing node, it replaces that one.

        An operand is a tensor, its name, a number or a tuple of ints, or a list where the op takes several.
        `after` has the control inputs. Type attributes follow from the operands, and others have defaults.
        """
        definition, template = _definition(op)
        proto = view.copy(template)
        for argument, operand in zip(definition.input_arg, operands):
            inputs = [self._input(value) for value in (operand if isinstance(operand, list) else [operand])]
            proto.input.extend(inputs)
            if argument.number_attr:
                attrs[argument.number_attr] = len(inputs)
            if argument.type_list_attr and argument.type_list_attr not in attrs:
                attrs[argument.type_list_attr] = [*map(self.dtype, operand)]
            if argument.type_attr and argument.type_attr not in attrs:
                attrs[argument.type_attr] = self.dtype(operand[0] if argument.number_attr else inputs[0])
        proto.input.extend(f"^{getattr(node, 'name', node)}" for node in after)
        for attr in definition.attr:
            if attr.name in attrs:
                _set(proto.attr[attr.name], attr.type, attrs.pop(attr.name))
        if attrs or len(operands) != len(definition.input_arg):
            raise TypeError(f"{op} does not take {len(operands)} operands and the attributes {list(attrs)}")
        proto.name = name or self.fresh(op)
        return self.add(proto)

    def constant(self, value: Any, dtype: Any, frame: str = "") -> str:
        frame = frame or self._frame
        key = (repr(value), dtype, frame, self.device)
        if key not in self._constants:
            tensor, after = tf.compat.v1.make_tensor_proto(value, dtype), filter(None, [frame])
            self._constants[key] = self.op("Const", after=after, value=tensor, dtype=tensor.dtype)
        return self._constants[key]

    def fresh(self, suffix: str) -> str:
        return self.names.fresh(self._prefix + suffix)

    def add(self, proto: NodeDef) -> str:
        """Adds a node that was made elsewhere, as `op` would."""
        proto.device = self.device
        if self._is_final:
            proto.attr[marks.REWRITTEN].b = True
        return self._put(proto)

    def copy(self, node: Node, name: str) -> NodeDef:
        """Adds a copy of the node as it was given, which records the node as its origin."""
        proto = view.copy(node.proto)
        proto.name = name
        marks.set_origin(proto, node.name)
        self._put(proto)
        return proto

    def rename(self, name: str, new_name: str) -> None:
        """Its consumers are the caller's concern. It replaces any node that has the new name."""
        proto = self.edit(name)
        del self._nodes[name]
        if name in self.graph.by_name:
            marks.set_origin(proto, name)
        proto.name = new_name
        self._put(proto)

    def edit(self, name: str) -> NodeDef:
        """The node of this name, to be changed in place."""
        given = self.graph.by_name.get(name)
        if given and self._nodes[name] is given.proto:
            self._nodes[name] = view.copy(given.proto)
        return self._nodes[name]

    def rewire(self, consumer: str, index: int, tensor: str) -> None:
        if consumer in self._nodes:
            self.edit(consumer).input[index] = tensor
        else:
            self._deferred[consumer].append((index, tensor))

    def replace_uses(self, tensor: Tensor, replacement: str) -> None:
        for consumer, index in tensor.uses:
            self.rewire(consumer.name, index, replacement)

    def remove(self, name: str, replacement: str = "") -> None:
        """Nodes that have it as a control input get `replacement`. Colocation with it ends."""
        if name not in self._removed:
            del self._nodes[name]
            self._removed[name] = replacement

    def nodes(self) -> list[NodeDef]:
        if self._deferred:
            raise LookupError(f"there is no node named {next(iter(self._deferred))!r}")
        gone = {name: other or name for name, other in self._removed.items() if name not in self._nodes}
        for name, proto in self._nodes.items() if gone else ():
            controls = [text[1:] for text in proto.input if text[0] == "^"]
            if not gone.keys().isdisjoint((*controls, *view.colocated_with(proto))):
                proto = self.edit(name)
                proto.input[len(proto.input) - len(controls) :] = dict.fromkeys(
                    f"^{gone.get(control, control)}" for control in controls
                )
                view.keep_colocation(proto, lambda other: other not in gone)
        return list(self._nodes.values())

    def _put(self, proto: NodeDef) -> str:
        self._nodes[proto.name] = proto
        for index, tensor in self._deferred.pop(proto.name, ()):
            proto.input[index] = tensor
        return str(proto.name)

    def _input(self, operand: Any) -> str:
        if isinstance(operand, (str, Tensor)):
            return str(getattr(operand, "name", operand))
        return self.constant(operand, tf.float32 if isinstance(operand, float) else tf.int32)

    def dtype(self, operand: Any) -> int:
        if isinstance(operand, Tensor):
            return operand.slot.dtype
        name, port = view.split_name(self._input(operand))
        node = self.graph.by_name.get(name)
        if node is None or self._nodes.get(name, node.proto) is not node.proto:
            node = Node(self._nodes[name], {})
        return node.outputs[port].slot.dtype


@functools.lru_cache(maxsize=None)
def _definition(op: str) -> tuple[OpDef, NodeDef]:
    """The op's definition, and a node with its defaults, which 1.15 does not fill in after Grappler."""
    definition = internals.op_def(op)
    if definition is None:
        raise LookupError(f"TensorFlow has no op named {op!r}")
    defaults = {attr.name: attr.default_value for attr in definition.attr if attr.HasField("default_value")}
    return definition, NodeDef(op=op, attr=defaults)


def _set(attr: AttrValue, kind: str, value: Any) -> None:
    if isinstance(value, AttrValue):
        attr.CopyFrom(value)
    elif kind.startswith("list("):
        items = [item.encode() if isinstance(item, str) else item for item in value]
        attr.CopyFrom(AttrValue(list=AttrValue.ListValue(**{_FIELDS[kind[5:-1]]: items})))
    else:
        attr.CopyFrom(AttrValue(**{_FIELDS[kind]: value.encode() if isinstance(value, str) else value}))
