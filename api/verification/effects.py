"""Runs a program's ops on real values so that nothing outside changes.

Variables are read where they are, and written in private copies. Random ops draw other numbers than the
program's, the same in every run. An op with any other effect does not run, and its results are unknown.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from typing import Any, Callable, List, Sequence

import tensorflow as tf

from castwise.base.tf import eager_ops
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.analysis.variables import dense_read
from castwise.graph_rewrite.graph import functions, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor

# An eager tensor for each of an op's results, or None where it is unknown.
Values = List[Any]

GETS_NEXT = opinfo.op_set("IteratorGetNext IteratorGetNextSync IteratorGetNextAsOptional")
READS_VARIABLE = opinfo.VARIABLE_READS | opinfo.op_set("VariableShape VarIsInitializedOp")
_READS_TABLE = opinfo.op_set("LookupTableFindV2 LookupTableSizeV2")
_STATELESS_FORMS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
# Their first input stands in for their result. For a collective, that is this replica's share.
_HANDS_ON = opinfo.op_set("""
    Identity StopGradient PreventGradient Snapshot CheckNumerics CheckNumericsV2 Print PlaceholderWithDefault
    CollectiveReduce CollectiveReduceV2 CollectiveReduceV3 NcclAllReduce LoopCond
""")
# Larger constants are made again each time, so that a frozen model's weights are not held twice.
_SMALL_CONSTANT = 1024


def is_read_only(node: Node) -> bool:
    """Whether running it once more changes nothing."""
    if node.definition is None or node.op == "PyFuncStateless" or any(functions.references(node.proto)):
        return False
    if node.op in READS_VARIABLE or node.op in _READS_TABLE or node.op in opinfo.ALLOW:
        return True
    return not (
        node.definition.is_stateful or (opinfo.info(node.op).writes and any(s.is_ref for s in node.slots))
    )


def changes_variable(node: Node) -> bool:
    info, has_handle = opinfo.info(node.op), bool(node.slots) and node.slots[0].dtype == tf.resource
    return has_handle and (info.on_variable or info.random) and node.op not in READS_VARIABLE


def is_random(node: Node) -> bool:
    """Whether its kernel keeps a generator of its own."""
    return opinfo.info(node.op).random and node.attr("seed2") is not None


def variable_type(node: Node) -> int:
    """The type of the variables that the op writes."""
    declared = None if opinfo.info(node.op).random else node.attr("dtype") or node.attr("T")
    return int(declared.type if declared else tf.int64.as_datatype_enum)


def written_variables(program: Program) -> dict[Tensor, int]:
    """Where the handle of each variable that the program writes comes from, and the variable's type."""
    writes = filter(changes_variable, program.flow.body)
    handles = (
        (tensor, node) for node in writes for tensor in node.inputs if tensor.slot.dtype == tf.resource
    )
    return {program.flow.origin(tensor): variable_type(node) for tensor, node in handles}


class Kernels:
    """Calls the kernels of nodes, and keeps what it has read from their attributes."""

    def __init__(self) -> None:
        self._calls: dict[Node, Callable[[Values], Values]] = {}

    def __call__(self, node: Node, inputs: Values) -> Values:
        call = self._calls.get(node)
        if call is None:
            call = self._calls[node] = self._prepared(node)
        return call(inputs)

    def _prepared(self, node: Node) -> Callable[[Values], Values]:
        if node.op == "Const":
            tensor = node.attr("value").tensor
            if tf.TensorShape(tensor.tensor_shape).num_elements() > _SMALL_CONSTANT:
                return lambda _: [tf.constant(tf.make_ndarray(tensor), tensor.dtype)]
            value = [tf.constant(tf.make_ndarray(tensor), tensor.dtype)]
            return lambda _: value
        if dense_read(node):
            # A sparse read would make TensorFlow copy the variable in each later read.
            read = functools.partial(eager_ops.call, "ReadVariableOp", dtype=node.outputs[0].slot.dtype)
            return lambda inputs: [tf.gather(read(inputs[0]), inputs[1])]
        attributes, results = dict(_pairs(eager_ops.attributes(node.proto))), len(node.outputs)
        if "seed2" in attributes:
            attributes.update(seed=_seed(node), seed2=1)
        flat = tuple(itertools.chain.from_iterable(attributes.items()))
        return lambda inputs: eager_ops.run(node.op, inputs, flat, results)


def _pairs(flat: Sequence[Any]) -> Any:
    return zip(flat[::2], flat[1::2])


def _seed(node: Node) -> int:
    return zlib.crc32(node.name.encode()) >> 1


class Effects:
    """The state of one run. `next_element(node, iterator)` gives None where there is none to be had."""

    def __init__(self, kernels: Kernels, next_element: Callable[[Node, Any], Values | None]) -> None:
        self._kernels, self._next_element = kernels, next_element
        # By the id of a variable's handle: that handle, and its copy's.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._forgotten: dict[int, Any] = {}
        self._read_iterators: set[int] = set()
        self._draws = itertools.count()
        # Whether an iterator was asked for more than its one element.
        self.is_out_of_data = False

    @staticmethod
    def repeats(node: Node) -> bool:
        """Whether a random op draws the same numbers in every run."""
        return node.op in _STATELESS_FORMS

    def close(self) -> None:
        for _, copy in self._copies.values():
            eager_ops.destroy(copy)
        self._copies.clear()

    def skip(self, node: Node, inputs: Values) -> None:
        """Notes that an op cannot run, so that what it would have written is unknown from now on."""
        if changes_variable(node) and inputs[0] is not None:
            self._forgotten[id(inputs[0])] = inputs[0]

    def run(self, node: Node, inputs: Values) -> Values | None:
        """None if the results cannot be known. An op that fails here will fail in the real call too."""
        if node.op in _HANDS_ON:
            return inputs[:1]
        if node.op in GETS_NEXT:
            return self._element(node, inputs[0])
        try:
            return self._results(node, inputs)
        except (tf.errors.OpError, LookupError):
            return None

    def _results(self, node: Node, inputs: Values) -> Values | None:
        if node.op in _TENSOR_ARRAYS:
            return _TENSOR_ARRAYS[node.op](*inputs)
        if node.slots and node.slots[0].is_ref:
            # A reference variable's value is passed around in its place.
            return inputs[1:2] if node.op == "Assign" else inputs[:1]
        if node.op in _STATELESS_FORMS:
            seed = tf.constant([_seed(node), next(self._draws)])
            types = {"dtype": node.outputs[0].slot.dtype, "T": node.slots[0].dtype, "Tseed": tf.int32}
            return [eager_ops.call(_STATELESS_FORMS[node.op], inputs[0], seed, **types)]
        if self._forgotten and any(id(value) in self._forgotten for value in inputs):
            return None
        is_write = changes_variable(node)
        if not (is_write or node.op == "Const" or is_random(node) or is_read_only(node)):
            return None
        for handle in (value for value in inputs if is_write and value.dtype == tf.resource):
            if id(handle) not in self._copies:
                value = eager_ops.call("ReadVariableOp", handle, dtype=variable_type(node))
                self._copies[id(handle)] = handle, eager_ops.variable(value)
        if self._copies:
            inputs = [self._copies.get(id(value), (None, value))[1] for value in inputs]
        return self._kernels(node, inputs)

    def _element(self, node: Node, iterator: Any) -> Values | None:
        element = None if id(iterator) in self._read_iterators else self._next_element(node, iterator)
        self._read_iterators.add(id(iterator))
        if element is None:
            self.is_out_of_data = True
        elif node.op == "IteratorGetNextAsOptional":
            return [
                eager_ops.call(
                    "OptionalFromValue", *element, Toutput_types=[*map(eager_ops.type_of, element)]
                )
            ]
        return element


class _TensorArray(dict):
    """TensorFlow's own lasts for one op when it runs eagerly."""

    size = 0


def _new_array(size: Any) -> Values:
    array = _TensorArray()
    array.size = int(size)
    return [array, tf.constant(0.0)]


def _scatter(array: _TensorArray, indices: Sequence[int], items: Sequence[Any], flow: Any) -> Values:
    array.update(zip(indices, items))
    array.size = max(array.size, max(indices, default=-1) + 1)
    return [flow]


_TENSOR_ARRAYS: dict[str, Callable[..., Values]] = {
    "TensorArrayV3": _new_array,
    "TensorArrayWriteV3": lambda array, index, item, flow: _scatter(array, [int(index)], [item], flow),
    "TensorArrayScatterV3": lambda array, at, rows, flow: _scatter(
        array, at.numpy().tolist(), tf.unstack(rows), flow
    ),
    "TensorArrayReadV3": lambda array, index, _: [array[int(index)]],
    "TensorArrayGatherV3": lambda array, at, _: [tf.stack([array[index] for index in at.numpy().tolist()])],
    "TensorArraySizeV3": lambda array, _: [tf.constant(array.size)],
}
