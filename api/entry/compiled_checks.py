"""Brings the tests for an overflow out of the functions that XLA compiles, since XLA drops assertions.

Such a function gets one more result: the number of the test that has failed, or 0. It then leaves its
variables as they were, and its caller raises.
"""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_INT32, DT_STRING

from castwise.base.tf import tracing
from castwise.graph_rewrite import pipeline
from castwise.graph_rewrite.analysis.outline import Outline
from castwise.graph_rewrite.graph import functions
from castwise.graph_rewrite.graph.view import Graph, Node
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.stages import checks
from castwise.verification import effects

Run = Callable[[Sequence[Any]], Any]
_NUMBER = "castwise_failed_test"


class Reporting:
    """Changes `library`, in which `main` is the function that is called eagerly."""

    def __init__(self, library: dict[str, FunctionDef], main: str) -> None:
        self._library = library
        self._signatures = {name: function.signature for name, function in library.items()}
        self._messages = [""]
        self._is_outermost = tracing.asks_for_xla(library[main].attr) and self._has_tests([main])
        if self._is_outermost:
            library[main] = copy.deepcopy(library[self._undoing(main)])
            library[main].signature.name = main
        elif not tracing.asks_for_xla(library[main].attr):
            self._raise_in(main, set())

    def around(self, run: Run) -> Run:
        """What calls the new `main` and gives the old one's results."""

        def checked(arguments: Sequence[Any]) -> Any:
            *results, number = run(arguments)
            if int(number):
                raise tf.errors.InvalidArgumentError(None, None, messages[int(number)])
            return results or None

        messages = self._messages
        return checked if self._is_outermost else run

    def _has_tests(self, names: list[str]) -> bool:
        called = functions.reachable([NodeDef(op=name) for name in names], self._library)
        return any(_message(node) for function in called for node in function.node_def)

    def _raise_in(self, name: str, seen: set[str]) -> None:
        seen.add(name)
        build, is_changed = self._builder(name), False
        for node in build.graph:
            callees = [callee for callee in functions.named_by(node.proto) if callee in self._library]
            if not (callees and self._has_tests(callees)):
                continue
            is_compiled = any(
                tracing.asks_for_xla(part.attr) for part in (node.proto, self._library[callees[0]])
            )
            if not (is_compiled and node.op in functions.PLAIN_CALLS):
                for callee in set(callees) - seen:
                    self._raise_in(callee, seen)
                continue
            # The call leaves its name to an op that hands its results on, once they have passed.
            call, is_changed = build.names.fresh(f"{node.name}/compiled"), True
            build.rename(node.name, call)
            number = self._widen(build.edit(call), node, self._undoing)
            build.at(node, frame=call)
            # Assert would print the rule's quotes with backslashes.
            texts = build.constant(
                [text.partition(" Keep")[0].encode() for text in self._messages], DT_STRING
            )
            text = build.op("GatherV2", texts, number, 0, Tindices=DT_INT32)
            passed = build.op("Assert", build.op("Equal", number, 0, T=DT_INT32), [text], summarize=1)
            for host_op in (texts, text, passed):
                build.edit(host_op).device = ""
            results = [f"{call}:{tensor.port}" for tensor in node.outputs] or [number]
            types = [tensor.slot.dtype for tensor in node.outputs] or [DT_INT32]
            build.op("IdentityN", results, name=node.name, after=[passed], T=types)
        if is_changed:
            nodes = build.nodes()
            self._library[name] = functions.from_nodes(nodes, self._library[name], self._signatures)
            self._library[name].signature.is_stateful = True

    def _undoing(self, name: str) -> str:
        """A function that calls this one, and puts its variables back if a test fails."""
        function = self._library[name]
        body = pipeline.body_of(function, self._signatures)
        written = effects.written_variables(Outline(body, self._library.values()))
        arguments, results = body.arguments(), body.results()
        build = Builder(Graph([tensor.node.proto for tensor in arguments], self._signatures))
        handles = [tensor for tensor in arguments if tensor in written]
        before = [build.op("ReadVariableOp", handle, dtype=written[handle]) for handle in handles]
        types = [*(tensor.slot.dtype for tensor in results), DT_INT32]
        call = build.op("StatefulPartitionedCall", arguments, after=before, Tout=types)
        build.edit(call).attr["f"].func.name = self._reporting(name)
        failed = build.op("Greater", f"{call}:{len(results)}", 0)
        effects_run = [call]
        for handle, old in zip(handles, before):
            new = build.op("ReadVariableOp", handle, after=[call], dtype=written[handle])
            effects_run.append(build.op("AssignVariableOp", handle, build.op("Select", failed, old, new)))
        like = copy.deepcopy(function)
        like.ClearField("control_ret")
        like.control_ret.update(zip(effects_run, effects_run))
        like.signature.control_output[:] = effects_run
        like.signature.is_stateful = True
        nodes = build.nodes()
        nodes += [
            functions.result(build.fresh("result"), f"{call}:{t}", types[t], t) for t in range(len(results))
        ]
        return self._added(nodes, like, f"{call}:{len(results)}", "undoing")

    def _reporting(self, name: str, loop_test: str | None = None) -> str:
        """The function with the number as a result. A loop's functions also get the number so far."""
        like, build = copy.deepcopy(self._library[name]), self._builder(name)
        in_loop, is_condition = loop_test is not None, name == loop_test
        numbers = []
        if in_loop:
            numbers.append(build.add(functions.argument(_NUMBER, DT_INT32, len(like.signature.input_arg))))
            like.signature.input_arg.add(name=_NUMBER, type=DT_INT32)
            if "_input_shapes" in like.attr:
                like.attr["_input_shapes"].list.shape.add()
        for node in () if is_condition else build.graph:
            build.at(node, frame="")
            callees = [callee for callee in functions.named_by(node.proto) if callee in self._library]
            if _message(node.proto):
                self._messages.append(_message(node.proto))
                numbers.append(
                    build.op("Select", build.op("IsNan", node.inputs[0]), len(self._messages) - 1, 0)
                )
            elif node.op in functions.LOOPS and self._has_tests(callees):
                loop = build.edit(node.name)
                loop.input.insert(len(node.inputs), build.constant(0, DT_INT32))
                test = loop.attr["cond"].func.name
                numbers.append(self._widen(loop, node, functools.partial(self._reporting, loop_test=test)))
            elif (node.op in functions.CALLS or node.op in self._library) and self._has_tests(callees):
                numbers.append(self._widen(build.edit(node.name), node, self._reporting))
        number = build.constant(0, DT_INT32)
        for other in numbers:
            number = build.op("Maximum", number, other, T=DT_INT32)
        return self._added(build.nodes(), like, None if is_condition else number, f"reporting{in_loop:d}")

    def _widen(self, proto: NodeDef, node: Node, replaced: Callable[[str], str]) -> str:
        """Makes the call take the number from the functions that replace its own, and returns that tensor."""
        if proto.op in self._library:
            proto.op = replaced(proto.op)
        else:
            proto.attr["T" if proto.op in functions.LOOPS else "Tout"].list.type.append(DT_INT32)
        for reference in functions.references(proto):
            reference.name = replaced(reference.name)
        for key in ("output_shapes", "_output_shapes"):
            if key in proto.attr and proto.attr[key].list.shape:
                proto.attr[key].list.shape.add()
        if "experimental_type" in proto.DESCRIPTOR.fields_by_name:
            proto.ClearField("experimental_type")
        return f"{proto.name}:{len(node.outputs)}"

    def _builder(self, name: str) -> Builder:
        return Builder(Graph(functions.to_nodes(self._library[name], self._signatures), self._signatures))

    def _added(self, nodes: list[NodeDef], like: FunctionDef, number: str | None, kind: str) -> str:
        if number:
            nodes.append(
                functions.result(f"{_NUMBER}_result", number, DT_INT32, len(like.signature.output_arg))
            )
            like.signature.output_arg.add(name=f"{_NUMBER}_result", type=DT_INT32)
        name = like.signature.name = f"{like.signature.name}_{kind}_{len(self._library)}"
        self._signatures[name] = like.signature
        self._library[name] = functions.from_nodes(nodes, like, self._signatures)
        return str(name)


def _message(node: NodeDef) -> str:
    message = node.attr["message"].s.decode() if node.op == "CheckNumerics" else ""
    return message if checks.culprit(message) else ""
