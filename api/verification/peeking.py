"""Takes the first element that a function will read from each of its iterators, and hands it back.

The function then gets another iterator, which gives that element and goes on with the user's. An element is
taken only if the call is sure to read it, whatever precision it runs in.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

import tensorflow as tf

from castwise.base.tf import eager_ops
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import functions, naming, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

from .calls import InputError, Shapes
from .effects import GETS_NEXT, Effects, Kernels, Values, changes_variable
from .interpreter import Interpreter
from .slicing import Slice

_PASS_ON = GETS_NEXT | functions.CALLS | {"Identity", "IdentityN", "_Retval"}


class _Taken(NamedTuple):
    iterator: Any
    element: Values
    shapes: list[tf.TensorShape]


class _Measuring(Interpreter):
    def __init__(self, part: Slice, effects: Effects, elements: set[Tensor]) -> None:
        super().__init__(part, effects)
        self._elements = elements
        self.shapes: Shapes = {}

    def produced(self, tensor: Tensor, value: Any) -> None:
        if tensor in self._elements:
            self.shapes[naming.as_written(tensor.name)] = eager_ops.shape_of(value)


class Peek:
    def __init__(self, program: Program, arguments: Mapping[Tensor, Any]) -> None:
        self._program, self._arguments = program, arguments
        # By the id of the iterator's handle.
        self._taken: dict[int, _Taken] = {}
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._stack.close()

    def take(self) -> Shapes:
        """Returns the shapes of the elements."""
        flow = self._program.flow
        readers = flow.nodes(GETS_NEXT)
        if not readers:
            return {}
        readers += [
            n for n in flow.nodes(("OptionalGetValue",)) if flow.origin(n.inputs[0]).node.op in GETS_NEXT
        ]
        elements = [tensor for node in readers for tensor in node.outputs]
        # These stay unknown, and so does any branch that depends on them.
        inexact = {
            t for n in flow.body if n.op in opinfo.ALLOW or opinfo.info(n.op).random for t in n.outputs
        }
        part = Slice(self._program, elements, inexact, filter(changes_variable, flow.body))
        run = _Measuring(
            part, Effects(Kernels(), self._take), {t for t in elements if t.slot.dtype != tf.variant}
        )
        run.run(self._program.roots[-1], self._arguments)
        return run.shapes

    def _take(self, node: Node, iterator: Any) -> Values | None:
        if id(iterator) not in self._taken and self._can_replace(iterator):
            shapes = [tf.TensorShape(shape) for shape in node.attr("output_shapes").list.shape]
            attributes = ("output_types", list(node.attr("output_types").list.type), "output_shapes", shapes)
            try:
                element = eager_ops.run("IteratorGetNext", [iterator], attributes, len(shapes))
            except tf.errors.OutOfRangeError:
                return None
            except tf.errors.OpError as error:
                raise InputError(error) from None
            self._taken[id(iterator)] = _Taken(iterator, element, shapes)
        return self.element_of(iterator)

    def _can_replace(self, iterator: Any) -> bool:
        """Whether it is an argument that the function only reads from. Datasets are made on a CPU."""
        flow, main = self._program.flow, self._program.roots[-1]
        given = [tensor for tensor, value in self._arguments.items() if value is iterator]
        handles = reachable(given, lambda t: (r for r in flow.results(t) if r.slot.dtype == tf.resource))
        users = [user for handle in handles for user, _ in handle.uses]
        is_returned = any(user.op == "_Retval" and flow.body[user] is main for user in users)
        is_only_read = all(user.op in _PASS_ON or user in flow.body[user].callees for user in users)
        return bool(given) and "CPU" in iterator.device and is_only_read and not is_returned

    def element_of(self, iterator: Any) -> Values | None:
        taken = self._taken.get(id(iterator))
        return taken and taken.element

    def has_read(self, node: Node, program: Program) -> bool:
        """Whether the node reads an iterator that a replay can stand in for."""
        given = dict(zip(program.roots[-1].arguments(), self._arguments.values()))
        return node.op in GETS_NEXT and id(given.get(program.flow.origin(node.inputs[0]))) in self._taken

    def handing_back(self, arguments: Iterable[Any]) -> list[Any]:
        """The arguments for the real call."""
        return self._stack.enter_context(self.replaying(arguments, goes_on=True))

    @contextlib.contextmanager
    def replaying(self, arguments: Iterable[Any], goes_on: bool = False) -> Iterator[list[Any]]:
        with contextlib.ExitStack() as stack:
            handles = {}
            for key, (iterator, element, shapes) in self._taken.items():
                with tf.device(iterator.device):
                    replay = eager_ops.Replay(element, shapes, iterator if goes_on else None)
                handles[key] = stack.enter_context(contextlib.closing(replay)).handle
            yield [handles.get(id(argument), argument) for argument in arguments]
