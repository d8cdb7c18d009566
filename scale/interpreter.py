"""Finds the unit of each tensor of a graph, going forward through its ops and the functions that they call.

A variable's unit is that of what was last written to it.
"""

from __future__ import annotations

import weakref
from typing import Any, Sequence

import tensorflow as tf

from castwise.base.tf.tf_compat import is_handle
from castwise.scale import units
from castwise.scale.units import PLAIN, UNKNOWN, ZERO, Kind, Unit

# A graph tensor's attribute: a function that takes the interpreter and gives the tensor's unit.
RULE = "_castwise_rule"
# By the name of their function.
graphs: weakref.WeakValueDictionary[str, tf.Graph] = weakref.WeakValueDictionary()

# For each op that calls functions, the attributes that name them, and how many inputs are its own.
_CALLS = {
    "PartitionedCall": (("f",), 0),
    "While": (("body",), 0),
    "If": (("then_branch", "else_branch"), 1),
    "Case": (("branches",), 1),
}


class Interpreter:
    """`updates` has, for each manager, the last reading of its scale before each update so far."""

    def __init__(self, graph: Any, updates: dict[Any, tuple[Any, ...]]) -> None:
        self.graph, self.updates = graph, dict(updates)
        self._visited = 0
        self._units: dict[int, Unit] = {}
        # For a tensor that only hands on a variable, the id of that.
        self._aliases: dict[int, int] = {}

    def of(self, tensor: Any) -> Unit:
        return self._units.get(self._place(tensor), PLAIN)

    def advance(self, arguments: Sequence[Unit]) -> Interpreter:
        """Visits the ops that are new, given the units of the graph's inputs."""
        inputs = dict(zip(map(id, getattr(self.graph, "inputs", ())), arguments))
        self._units.update((key, unit) for key, unit in inputs.items() if key not in self._units)
        for op in self.graph.get_operations()[self._visited :]:
            self._visited += 1
            if not (op.outputs and id(op.outputs[0]) in inputs):
                self._visit(op.type, op)
            for output in op.outputs:
                if hasattr(output, RULE):
                    self._units[self._place(output)] = getattr(output, RULE)(self)
        return self

    def scale(self, manager: Any, tensor: Any) -> Unit:
        """That of the manager's scale, read at this point."""
        return Unit(1, (manager, len(self.updates.get(manager, ()))), manager=manager, scale=tensor)

    def _place(self, tensor: Any) -> int:
        return self._aliases.get(id(tensor), id(tensor))

    def _visit(self, kind: str, op: tf.Operation) -> None:
        inputs, outputs = list(op.inputs or op.outputs), op.outputs
        given = [self.of(tensor) for tensor in inputs]
        attributes, own = _CALLS.get(kind.replace("Stateless", "").replace("Stateful", ""), ((), 0))
        callees = [graphs.get(f.name) for f in tf.nest.flatten([op.get_attr(key) for key in attributes])]
        if callees and all(hasattr(callee, "inputs") for callee in callees):
            results = self._call(callees, list(op.inputs)[own:], kind.endswith("While"))
            self._units.update(zip(map(id, outputs), results))
        elif units.WRITES.fullmatch(kind):
            self._store(inputs[0], units.of_variable(kind, inputs, given))
            self._aliases.update((id(output), self._place(inputs[0])) for output in outputs)
        elif kind.endswith("Switch") or (kind.endswith(("Identity", "Enter")) and is_handle(inputs[0])):
            self._aliases.update((id(output), self._place(inputs[0])) for output in outputs)
        elif kind == "ReadVariableOp" and given[0].kind is Kind.SCALE:
            self._units[id(outputs[0])] = self.scale(given[0].manager, outputs[0])
        elif kind == "NextIteration":
            for head in (merge.outputs[0] for merge in outputs[0].consumers()):
                self._units[id(head)] = _either([self.of(head), given[0]])
        else:
            unit = _either(given) if kind == "Merge" else units.of_result(kind, inputs, given)
            # Later iterations of a session's loop may change a zero.
            unit = UNKNOWN if kind == "Enter" and unit == ZERO else unit
            self._units.update((id(x), unit) for x in outputs if units.can_carry(x) or unit == units.GUARD)

    def _store(self, variable: Any, unit: Unit) -> None:
        if not self.graph.building_function and unit in (ZERO, PLAIN):
            # A session also holds the ops that initialise or clear a sum, and does not say when they run.
            unit = UNKNOWN if (unit, self.of(variable)) == (ZERO, PLAIN) else self.of(variable)
        self._units[self._place(variable)] = unit

    def _call(self, callees: Sequence[Any], inputs: Sequence[Any], repeats: bool) -> list[Unit]:
        """One of `callees` runs: once, or if it `repeats` until the units settle."""
        arguments = [self.of(tensor) for tensor in inputs]
        while True:
            runs = [Interpreter(callee, self.updates).advance(arguments) for callee in callees]
            for position, tensor in enumerate(inputs):
                if is_handle(tensor):
                    self._store(tensor, _either([run.of(run.graph.inputs[position]) for run in runs]))
            choices = [[run.of(output) for output in run.graph.outputs] for run in runs]
            if not repeats:
                self.updates = runs[0].updates if len(runs) == 1 else self.updates
                return [_either(choice) for choice in zip(*choices)]
            results = [_either(pair) for pair in zip(arguments, choices[0])]
            if results == arguments:
                return results
            arguments = results


def _either(choices: Sequence[Unit]) -> Unit:
    """A scale that was read in a branch or a loop is out of reach after it."""
    return (choices[0] if len(set(choices)) == 1 else units.joined("Merge", choices)).but(scale=None)
