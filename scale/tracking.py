"""Keeps the unit of each tensor: in eager mode as its op runs, and in a graph by interpreting that.

A traced function is interpreted for the units of its arguments and variables before it runs.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence

import tensorflow as tf

from castwise.base.tf import definitions, differentiation, eager_context, internals, tf_compat, tracing
from castwise.base.tf.traced_functions import captures_of
from castwise.scale import gradients, interpreter, units
from castwise.scale.interpreter import Interpreter
from castwise.scale.units import PLAIN, UNKNOWN, WEIGHT, ZERO, Kind, Unit

# An eager tensor's attribute: its unit, and a hold on the watch if the tensor needs that.
_MARK = "_castwise_unit"
# A graph's attributes.
_INTERPRETER, _HAS_RULES, _OUTCOMES = "_castwise_interpreter", "_castwise_has_rules", "_castwise_outcomes"

# Units are kept while one of these lives.
ledgers: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.lru_cache(maxsize=None)
def install() -> None:
    differentiation.on_gradients(_differentiate)
    definitions.on_definition(_register)
    for function in definitions.defined_so_far():
        _register(function)


def of(tensor: Any) -> Unit:
    is_symbolic = isinstance(tensor, tf.Tensor) and not internals.is_eager(tensor)
    return interpreted(tensor.graph).of(tensor) if is_symbolic else getattr(tensor, _MARK, (PLAIN,))[0]


def interpreted(graph: Any) -> Interpreter:
    """Of a graph that is being built. Only its calls will show what its arguments carry."""
    outer, captures = getattr(graph, "outer_graph", None), captures_of(graph)
    if not getattr(graph, _INTERPRETER, None):
        setattr(graph, _INTERPRETER, Interpreter(graph, interpreted(outer).updates if outer else {}))

    def supposed(captured: Any) -> Unit:
        if captured is not None and not internals.is_eager(captured):
            return outer_of(captured.graph)(captured)
        return UNKNOWN if of(captured) == PLAIN else _on_entry(of(captured))

    outer_of = functools.lru_cache(maxsize=None)(lambda other: interpreted(other).of)
    arguments = [supposed(captures.get(id(tensor))) for tensor in getattr(graph, "inputs", ())]
    return getattr(graph, _INTERPRETER).advance(arguments)


def mark(tensor: Any, rule: Callable[[Callable[[Any], Unit]], Unit]) -> None:
    """`rule` gives the tensor's unit from those of earlier tensors. In a function it runs for each call."""
    if internals.is_eager(tensor):
        _put(tensor, rule(of))
    else:
        add_rule(tensor, lambda current: rule(current.of))


def add_rule(tensor: Any, rule: Callable[[Interpreter], Unit]) -> None:
    setattr(tensor, interpreter.RULE, rule)
    for graph in tracing.enclosing_graphs():
        setattr(graph, _HAS_RULES, True)


def mark_scale(tensor: Any, manager: Any) -> None:
    """Takes a reading of the scale, or the handle of its variable."""
    if tensor.dtype == tf.resource:
        mark(tensor, lambda _: Unit(1, manager, kind=Kind.SCALE, manager=manager))
    elif internals.is_eager(tensor) or not manager.is_dynamic:
        mark(tensor, lambda _: Unit(1, float(tf.get_static_value(tensor)), manager=manager))
    else:
        add_rule(tensor, lambda current: current.scale(manager, tensor))


def local(value: Any) -> Any:
    """A gradient's values, as a tensor that a rule in the graph being built can ask about."""
    tensor = None if value is None else tf.convert_to_tensor(gradients.values_of(value))
    is_foreign = tensor is not None and tf_compat.in_function() and not tf_compat.is_from_here(tensor)
    return tf.identity(tensor) if is_foreign else tensor


def _put(tensor: Any, unit: Unit) -> None:
    is_variable = tensor.dtype == tf.resource
    # While scaled gradients are unaccounted for, a true one that is not followed would be taken for them.
    is_rival = unit.is_followed and not is_variable and any(ledger.is_waiting for ledger in ledgers)
    hold = watch.hold() if ledgers and (unit.power or unit.error or is_rival) else None
    setattr(tensor, _MARK, (PLAIN if is_variable and unit == ZERO else unit, hold))


def _follow(op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    given = [of(tensor) for tensor in inputs]
    if all(unit is PLAIN for unit in given):
        return
    if units.WRITES.fullmatch(op):
        unit = units.of_variable(op, inputs, given)
        _put(inputs[0], ZERO if _is_empty(inputs[0], unit) else unit)
    elif op == "ReadVariableOp" and given[0].kind is Kind.SCALE:
        mark_scale(outputs[0], given[0].manager)
    else:
        unit = units.of_result(op, inputs, given)
        for output in outputs or ():
            if units.can_carry(output) or unit == units.GUARD:
                _put(output, unit)


watch = eager_context.Watch(_follow)


def _differentiate(targets: Any, seeds: Any, variables: Any, compute: Callable[[], list[Any]]) -> list[Any]:
    if not ledgers:
        return compute()
    for handle in variables:
        mark(handle, lambda _: WEIGHT)
        if not internals.is_eager(handle):
            setattr(handle.graph, _INTERPRETER, None)
    terms = [(local(target), local(seed)) for target, seed in zip(targets, seeds)]

    def of_gradient(unit_of: Callable[[Any], Unit]) -> Unit:
        parts = [units.product("A gradient", *map(unit_of, term), units.UNSCALED) for term in terms]
        return units.joined("A gradient", parts).checked()

    unit = of_gradient(of)
    with watch.paused():
        grads = compute()
    if unit.power or variables:
        _announce(unit)
    for values in filter(units.can_carry, map(gradients.values_of, grads)):
        mark(values, of_gradient)
    return grads


def _announce(unit: Unit) -> None:
    for ledger in list(ledgers):
        ledger.note_gradients(unit)


def _register(function: definitions.Traced) -> None:
    interpreter.graphs[function.name] = function.graph
    function.wrap_calls(_call)


def _call(name: str, arguments: Sequence[Any], call: Callable[[Sequence[Any]], Any]) -> Any:
    graph = interpreter.graphs.get(name)
    has_rules = getattr(graph, _HAS_RULES, False)
    if tf.executing_eagerly():
        is_involved = ledgers and (has_rules or watch.is_held) and hasattr(graph, "inputs")
        return _checked(graph, arguments, call) if is_involved and not watch.is_paused else call(arguments)
    tracing.keep(graph)
    outputs = call(arguments)
    if has_rules:
        # The caller needs checking too, and a session's graph can be checked at once.
        add_rule(tf.constant(False), lambda _: PLAIN)
    if ledgers and not tf_compat.in_function():
        interpreted(tf_compat.v1.get_default_graph())
    return outputs


def _checked(graph: Any, arguments: Sequence[Any], call: Callable[[Sequence[Any]], Any]) -> Any:
    scale_of = functools.lru_cache(maxsize=None)(lambda manager: float(manager.get_loss_scale()))
    arguments, given = list(arguments), [of(argument) for argument in arguments]
    for position, unit in enumerate(given):
        ratio = isinstance(unit.reading, float) and scale_of(unit.manager) / unit.reading
        if ratio == 1 or (ratio and arguments[position].dtype.is_floating):
            # The function knows only the present scale.
            given[position] = _on_entry(unit)
            if ratio != 1:
                arguments[position] *= ratio**unit.power
    error, results, after = _outcome(graph, given)
    if error or any(unit.error for unit in (*results, *after)):
        given = [ZERO if _is_empty(argument, unit) else unit for argument, unit in zip(arguments, given)]
        error, results, after = _outcome(graph, given)
    if error:
        raise RuntimeError(error)

    written = [(handle, unit) for handle, before, unit in zip(arguments, given, after) if unit != before]
    # The function may change the scale, so that is read first.
    managers = {unit.manager for unit in (*results, *after) if isinstance(unit.reading, tuple)}
    on_entry = {manager: scale_of(manager) for manager in managers}
    with watch.paused():
        outputs = call(arguments)
    for tensor, unit in (*zip(outputs or (), results), *written):
        if isinstance(unit.reading, tuple):
            number = float(unit.manager.get_loss_scale()) if unit.reading[1] else on_entry[unit.manager]
            unit = unit.but(reading=number, scale=None)
        if unit.power and unit.is_followed:
            _announce(unit)
        _put(tensor, unit)
    return outputs


def _outcome(graph: Any, given: Sequence[Unit]) -> tuple[str, Sequence[Unit], Sequence[Unit]]:
    """The error that a call raises, or else the units of its results, and of its arguments afterwards."""
    known, key = getattr(graph, _OUTCOMES, {}), (len(graph.outputs), *given)
    setattr(graph, _OUTCOMES, known)
    if key not in known:
        try:
            run = Interpreter(graph, {}).advance(given)
            known[key] = "", [*map(run.of, graph.outputs)], [*map(run.of, graph.inputs)]
        except RuntimeError as error:
            known[key] = str(error), (), ()
    return known[key]


def _on_entry(unit: Unit) -> Unit:
    """The unit of an eager value, for a function that is called while its scale is current."""
    is_relative = isinstance(unit.reading, float) and unit.manager.is_dynamic
    return unit.but(reading=(unit.manager, 0)) if is_relative else unit


def _is_empty(tensor: Any, unit: Unit) -> bool:
    with watch.paused():
        return unit.kind is Kind.VALUE and units.can_carry(tensor) and internals.is_zero(tensor)
