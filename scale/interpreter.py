"""Finds the unit of each tensor of a graph, going forward through its ops and the functions that they call.

A variable's unit is that of what was last written to it.
"""

from __future__ import annotations

import weakref
from typing import Any, Sequence

import tensorflow as tf

from castwise.base.tf.tf_compat import is_handle
from castwise.scale import units
from castwise.scale.units import PLAIN, UNKNOWN, ZERO, Kind, ScaleUnit

# A graph tensor's attribute: a function that takes the interpreter and gives the tensor's unit.
RULE = "_castwise_rule"
# By the name of their function.
graphs: weakref.WeakValueDictionary[str, tf.Graph] = weakref.WeakValueDictionary()
# For each op that calls functions, the attributes that name them.
_CALLS = {"PartitionedCall": "f", "While": "body", "If": "then_branch else_branch", "Case": "branches"}


class Interpreter:
    """Infers a graph's units. `updates` has each manager's last scale reading before each update so far."""

    def __init__(self, graph: Any, updates: dict[Any, tuple[Any, ...]]) -> None:
        self.graph, self.updates, self.version = graph, dict(updates), None
        self._visited = 0
        self._units: dict[int, ScaleUnit] = {}
        # For a tensor that only hands on a variable, the id of that.
        self._aliases: dict[int, int] = {}

    def of(self, tensor: Any) -> ScaleUnit:
        return self._units.get(self._place(tensor), PLAIN)

    def put(self, tensor: Any, unit: ScaleUnit) -> None:
        if is_handle(tensor) and not self.graph.building_function and unit in (ZERO, PLAIN):
            # A session also holds the ops that initialise or clear a sum, and does not say when they run.
            unit = UNKNOWN if (unit, self.of(tensor)) == (ZERO, PLAIN) else self.of(tensor)
        self._units[self._place(tensor)] = unit

    def scale(self, manager: Any, tensor: Any) -> ScaleUnit:
        """The unit of the manager's scale, read at this point."""
        reading = (manager, len(self.updates.get(manager, ()))) if manager.is_dynamic else manager.loss_scale
        return ScaleUnit(1, reading, manager=manager, scale=tensor)

    def follow(self, op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        given = [self.of(tensor) for tensor in inputs]
        if units.WRITES.fullmatch(op):
            self.put(inputs[0], units.of_variable(op, inputs, given))
        elif op == "ReadVariableOp" and given[0].kind is Kind.SCALE:
            self.put(outputs[0], self.scale(given[0].manager, outputs[0]))
        else:
            unit = units.of_result(op, inputs, given)
            for output in outputs if unit.kind in units.TESTS else filter(units.can_carry, outputs):
                self.put(output, unit)

    def advance(self, arguments: Sequence[ScaleUnit]) -> Interpreter:
        """Visits the ops that are new, given the units of the graph's inputs."""
        inputs = dict(zip(map(id, getattr(self.graph, "inputs", ())), arguments))
        self._units.update((key, unit) for key, unit in inputs.items() if key not in self._units)
        for op in self.graph.get_operations()[self._visited :]:
            self._visited += 1
            if not (op.outputs and id(op.outputs[0]) in inputs):
                self._visit(op, list(op.inputs), op.outputs)
            for output in op.outputs:
                if hasattr(output, RULE):
                    self.put(output, getattr(output, RULE)(self))
        self.version = self.graph.version
        return self

    def _place(self, tensor: Any) -> int:
        # A session's branch or loop takes in a tensor through an op that may be built after its consumer.
        while tensor is not None and tensor.op.type.endswith(("Switch", "Enter")):
            tensor = tensor.op.inputs[0]
        return self._aliases.get(id(tensor), id(tensor))

    def _visit(self, op: tf.Operation, inputs: list[Any], outputs: list[Any]) -> None:
        kind = op.type.replace("Stateless", "").replace("Stateful", "")
        functions = [op.get_attr(attribute) for attribute in _CALLS.get(kind, "").split()]
        callees = [graphs.get(function.name) for function in tf.nest.flatten(functions)]
        if callees and all(hasattr(callee, "inputs") for callee in callees):
            results = self._call(callees, inputs[1:] if kind in ("If", "Case") else inputs, kind == "While")
            self._units.update(zip(map(id, outputs), results))
        elif kind == "Merge":
            # At the head of a session's loop, the other input is yet to come, and may change a zero.
            unit = _either([self.of(x) for x in inputs if x.op.type != "NextIteration"])
            self.put(outputs[0], UNKNOWN if unit == ZERO else unit)
        elif kind == "NextIteration":
            for head in (merge.outputs[0] for merge in outputs[0].consumers()):
                self.put(head, _either([self.of(head), self.of(inputs[0])]))
        elif not kind.endswith(("Switch", "Enter")):
            self.follow(kind, inputs or outputs, outputs)
            if (kind.endswith("Identity") or kind.startswith("Assign")) and is_handle(inputs[0]):
                self._aliases.update((id(output), self._place(inputs[0])) for output in outputs)

    def _call(self, callees: Sequence[Any], inputs: Sequence[Any], repeats: bool) -> list[ScaleUnit]:
        """Interprets a call of one of `callees`: once, or if it `repeats` until the units stop changing."""
        arguments = [self.of(tensor) for tensor in inputs]
        while True:
            runs = [Interpreter(callee, self.updates).advance(arguments) for callee in callees]
            for position, tensor in enumerate(inputs):
                if is_handle(tensor):
                    self.put(tensor, _either([run.of(run.graph.inputs[position]) for run in runs]))
            choices = [[run.of(output) for output in run.graph.outputs] for run in runs]
            if not repeats:
                self.updates = runs[0].updates if len(runs) == 1 else self.updates
                return [_either(choice) for choice in zip(*choices)]
            before, arguments = arguments, [_either(pair) for pair in zip(arguments, choices[0])]
            if arguments == before:
                return arguments


def _either(choices: Sequence[ScaleUnit]) -> ScaleUnit:
    """Joins units from branches or iterations. A scale that was read in there is out of reach afterwards."""
    return (choices[0] if len(set(choices)) == 1 else units.joined("Merge", choices)).but(scale=None)
