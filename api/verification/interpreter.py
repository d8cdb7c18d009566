"""Runs a slice of a program op by op, eagerly, with its calls, branches and loops."""

from __future__ import annotations

from typing import Any, Dict, Mapping

from castwise.graph_rewrite.graph import functions, opinfo
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node, Tensor, is_back_edge

from .effects import Effects, Values
from .slicing import Frame, Slice, pivots

# After this many ops every loop ends, so that a check of a long one costs seconds.
_MOST_OPS = 100_000
# The value of a tensor in a branch that is not taken.
_DEAD = object()

_Environment = Dict[Tensor, Any]


class Interpreter:
    """One run. A subclass changes or watches it by overriding `compute`, `decide` and `produced`."""

    def __init__(self, part: Slice, effects: Effects) -> None:
        self._slice, self._effects = part, effects
        self._arguments, self._results = part.dependencies.arguments, part.dependencies.results
        self._ops = 0
        self._has_gone_on: dict[Frame, bool] = {}

    def run(self, main: Body, given: Mapping[Tensor, Any]) -> None:
        try:
            self._run(main, (), dict(given))
        finally:
            self._effects.close()

    def compute(self, node: Node, inputs: Values) -> Values | None:
        """The op's results, or None if they are unknown. All its inputs are known."""
        return self._effects.run(node, inputs)

    def decide(self, choice: int | None) -> int | None:
        """Given the branch that the run is about to take, or whether a loop goes on, it has the last word."""
        return choice

    def produced(self, tensor: Tensor, value: Any) -> None:
        """Sees each value of the slice that is known."""

    def _run(self, body: Body, frame: Frame, values: _Environment) -> None:
        for work, last_reads in self._slice.steps(body).get(frame, ()):
            if isinstance(work, Node):
                self._step(body, frame, work, values)
            else:
                self._run_frame(body, work, values)
            for tensor in last_reads:
                values.pop(tensor, None)

    def _step(self, body: Body, frame: Frame, node: Node, values: _Environment) -> None:
        if node.op == "_Arg":
            return
        self._ops += 1
        inputs = [values.get(tensor) for tensor in node.inputs]
        results: Values | None
        if node.op in opinfo.MERGES:
            results = self._merged(node, values)
        elif any(value is _DEAD for value in (*inputs, *map(values.get, pivots(node)))):
            results = [_DEAD] * len(node.outputs)
        elif node in body.callees:
            results = self._call(node, body.callees[node], inputs)
        elif node.op in opinfo.SWITCHES:
            port = self._chosen(node, inputs[1])
            results = None if port is None else [inputs[0] if t.port == port else _DEAD for t in node.outputs]
        elif node.op == "LoopCond":
            results = [self._goes_on(inputs[0])]
            self._has_gone_on[frame] = results[0]
        elif node.op in opinfo.CONTROL_FLOW or node.op == "IdentityN":
            results = inputs
        elif any(value is None for value in inputs):
            results = None
            self._effects.skip(node, inputs)
        else:
            results = self.compute(node, inputs)
        for tensor, value in zip(node.outputs, results or [None] * len(node.outputs)):
            if tensor in self._slice.parts:
                values[tensor] = value
                if value is not None and value is not _DEAD:
                    self.produced(tensor, value)

    def _merged(self, merge: Node, values: _Environment) -> Values:
        """After a loop's first iteration, a variable has the value that the last one left."""
        sources = [tensor for tensor in merge.inputs if is_back_edge(tensor.node) and tensor in values]
        sources = sources or [tensor for tensor in merge.inputs if not is_back_edge(tensor.node)]
        alive = (value for value in map(values.get, sources) if value is not _DEAD)
        return [next(alive, _DEAD), None]

    def _chosen(self, node: Node, selector: Any) -> int | None:
        if selector is None or isinstance(selector, bool):
            return self.decide(None) if selector is None else int(selector)
        value = selector.numpy()
        return self.decide(int(value if "Case" in node.op or node.op == "_SwitchN" else bool(value)))

    def _goes_on(self, predicate: Any) -> bool:
        may_go_on = predicate is not None and self._ops < _MOST_OPS and not self._effects.is_out_of_data
        return bool(self.decide(int(may_go_on and bool(predicate.numpy()))))

    def _run_frame(self, body: Body, frame: Frame, values: _Environment) -> None:
        nodes = [step.work for step in self._slice.steps(body)[frame] if isinstance(step.work, Node)]
        carried = [node.outputs[0] for node in nodes if is_back_edge(node)]
        while True:
            self._run(body, frame, values)
            if not self._has_gone_on.pop(frame, False):
                break
        for tensor in carried:
            values.pop(tensor, None)

    def _call(self, node: Node, callees: dict[str, Body], inputs: Values) -> Values | None:
        if node.op in functions.LOOPS:
            test, step = (callees[node.attr(key).func.name] for key in ("cond", "body"))
            while self._goes_on(self._returned(test, inputs)[0]):
                inputs = self._returned(step, inputs)
            return inputs
        if node.op not in functions.BRANCHES:
            return self._returned(next(iter(callees.values())), inputs)
        choice = self._chosen(node, inputs[0])
        if choice is None:
            return None
        is_case = "Case" in node.op
        branches = (
            node.attr("branches").list.func
            if is_case
            else [node.attr(f"{w}_branch").func for w in ("else", "then")]
        )
        return self._returned(
            callees[branches[choice if 0 <= choice < len(branches) else -1].name], inputs[1:]
        )

    def _returned(self, callee: Body, inputs: Values) -> Values:
        values = dict(zip(self._arguments[callee], inputs))
        self._run(callee, (), values)
        return [values.get(tensor) for tensor in self._results[callee]]
