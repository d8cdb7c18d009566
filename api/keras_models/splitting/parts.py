"""Traces a step on one part of a batch so that the parts' results add up to the whole batch's, or refuses."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from castwise.base.keras import keras_compat, keras_model
from castwise.base.tf import editing, patches, traced_functions
from castwise.keras_models.splitting.coupling import Analysis, Write, scaled, variable_id
from castwise.keras_models.splitting.values import (
    Counted,
    Coupled,
    Read,
    Relation,
    Rows,
    Shared,
    Statistic,
    Total,
    join,
    named,
)


class CouplingError(Exception):
    """The parts would not give the whole batch's result. The message says why."""


class Part:
    """The step is traced on `rows`, within `following`, and then `finish` is called."""

    def __init__(
        self,
        model: Any,
        rows: Sequence[tf.Tensor],
        share: tf.Tensor,
        is_last: tf.Tensor,
        per_part_norms: bool,
    ) -> None:
        self._model, self._given, self._share, self._is_last = model, rows, share, is_last
        self.rows = [tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]]) for x in rows]
        self._analysis = Analysis(self.rows, share, per_part_norms)
        # The values that must be the whole batch's.
        self._results: list[Relation] = []
        # The variables that change in every part.
        self._accumulated: set[int] = set()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in keras_model.layers_of(self._model):
                if hasattr(layer, "moving_mean") and hasattr(layer, "moving_variance"):
                    converts = keras_model.converts_calls(layer)
                    call = traced_functions.calling_within(self._in_batch_norm, layer.call, converts)
                    stack.enter_context(keras_model.replaced(layer, "call", call))
            stack.callback(patches.install(patches.TAPE_GRADIENT, self._followed))
            yield

    def _followed(self, differentiate: Callable[..., Any]) -> Callable[..., Any]:
        def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            if tf.compat.v1.get_default_graph() is not self._analysis.graph:
                return differentiate(tape, target, sources, *args, **kwargs)
            return self._gradient(differentiate, tape, target, sources, *args, **kwargs)

        return gradient

    def _in_batch_norm(self, *_: Any) -> contextlib.AbstractContextManager:
        self._analysis.batch_norms.add(f"{tf.compat.v1.get_default_graph().get_name_scope()}/")
        return contextlib.nullcontext()

    def _gradient(
        self,
        differentiate: Callable[..., Any],
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The backward pass needs no analysis: the gradient of a total is a total of the same degree."""
        analysis = self._analysis
        with analysis.skipping():
            editing.record_again(tape, analysis.edited)
            gradients = differentiate(tape, target, sources, output_gradients, *args, **kwargs)
        targets = [tensor for tensor in tf.nest.flatten(target) if isinstance(tensor, tf.Tensor)]
        seeds = tf.nest.flatten(output_gradients)
        loss: Relation = Shared(is_zero=True)
        for tensor, seed in zip(targets, [*seeds, *[None] * len(targets)]):
            weight = analysis.of(seed) if isinstance(seed, tf.Tensor) else Shared()
            loss = join(tensor.op, loss, _weighted_sum(tensor, analysis.of(tensor), weight))
        for source, result in zip(tf.nest.flatten(sources), tf.nest.flatten(gradients)):
            value, wrt = loss, analysis.of(source) if isinstance(source, tf.Tensor) else Shared()
            if isinstance(loss, Total) and type(wrt) is Rows:
                value = wrt.but(sources=loss.sources, degree=loss.degree - 1 - wrt.degree)
            elif not isinstance(loss, Coupled) and (not isinstance(wrt, Shared) or wrt.degree):
                value = Coupled(reason=f"a gradient is taken with respect to {named(source.op)}")
            elif isinstance(loss, Total):
                value = loss.but(origin="a weight's gradient, which the optimizer's clipnorm can clip,")
            if result is not None:
                analysis.assume(getattr(result, "values", result), value)
        return gradients

    def note_update(self, variables: Sequence[Any]) -> None:
        self._analysis.advance()
        self._analysis.updated.update(_ids(variables))

    def finish(
        self, gradients: Sequence[tf.Tensor], logs: Mapping[str, Any]
    ) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """The part's terms of the batch's gradients and logs. `gradients` are times the share already."""
        analysis = self._analysis
        tensors = {key: tf.cast(log, tf.float32) for key, log in logs.items()}
        analysis.advance()
        self._results = [analysis.of(tensor) for tensor in gradients]
        terms = [
            scaled(x, self._share, -_additive(v, "a gradient").degree)
            for x, v in zip(gradients, self._results)
        ]
        logged = {key: _additive(analysis.of(tensor), f"the log {key!r}") for key, tensor in tensors.items()}
        self._account_for_writes([*self._results, *logged.values()])
        for value in self._results:
            self._check_reads(value, is_final=False)
        for value in logged.values():
            self._check_reads(value, is_final=_is_same(value))
        self._results += logged.values()
        return terms, {key: self._term(tensors[key], value) for key, value in logged.items()}

    def statistics(self) -> dict[int, tf.Tensor]:
        """By number, the part's terms of the statistics that the results need."""
        return {
            number: scaled(tensor, self._share, 1 - degree)
            for number, (tensor, degree) in self._needed().items()
        }

    def use(self, statistics: Mapping[int, tf.Tensor]) -> None:
        """Gives the step the whole batch's statistics, and gives the later passes the part's true shape."""
        if set(statistics) != set(self._needed()):
            raise ValueError(
                "memory_limit needs a step that builds the same graph each time that it is traced"
            )
        for number, (tensor, _) in self._needed().items():
            editing.reroute(tensor, tf.identity(statistics[number]))
        for hidden, given in zip(self.rows, self._given):
            editing.reroute(hidden, given)

    def _needed(self) -> dict[int, tuple[tf.Tensor, int]]:
        sources = (source for value in self._results for source in value.sources)
        numbers = sorted({source.number for source in sources if isinstance(source, Statistic)})
        return {number: self._analysis.statistics[number] for number in numbers}

    def _term(self, tensor: tf.Tensor, value: Relation) -> tf.Tensor:
        if _is_same(value):
            return tf.where(self._is_last, tensor, tf.zeros_like(tensor))
        return scaled(tensor, self._share, 1 - value.degree)

    def _account_for_writes(self, results: list[Relation]) -> None:
        analysis, model = self._analysis, self._model
        owned = _ids(variable for holder in (model, *model.metrics) for variable in holder.variables)
        values = [*results, *(w.value for w in analysis.writes.values() if not isinstance(w.value, Counted))]
        used = owned | {s.variable for value in values for s in value.sources if isinstance(s, Read)}
        for write in analysis.writes.values():
            advances_seed = write.variable in analysis.seeds and _is_same(write.value)
            # Such a variable only watches the sizes that the model runs on.
            records_size = isinstance(write.value, Counted) and write.variable not in used
            if not (advances_seed or records_size):
                self._account_for(write)

    def _account_for(self, write: Write) -> None:
        op, value = write.op, _additive(write.value, f"what {named(write.op)} writes")
        tensor = op.inputs[1]
        if not (write.adds or _is_same(value)):
            raise CouplingError(f"{named(op)} replaces a variable's value by one from the batch")
        is_deferred = _is_same(value) and (write.adds or write.previous is not None)
        if value.degree != 1 and (write.adds or is_deferred):
            if op.graph is not self._analysis.graph or not (tensor.dtype.is_floating or is_deferred):
                raise CouplingError(f"{named(op)} would change its variable once for each part")
            term = (
                self._term(tensor, value) if write.adds else tf.where(self._is_last, tensor, write.previous)
            )
            editing.set_input(op, 1, term)
        if not is_deferred:
            self._accumulated.add(write.variable)
        self._results.append(value)

    def _check_reads(self, value: Relation, is_final: bool) -> None:
        """Only in the last part does a variable get the value that the whole batch would give it."""
        for source in value.sources:
            if isinstance(source, Read) and (
                not is_final if source.is_written else source.variable in self._accumulated
            ):
                write = next(w for w in self._analysis.writes.values() if w.variable == source.variable)
                raise CouplingError(f"the step uses a variable that {named(write.op)} changes in each part")


def _ids(variables: Any) -> set[int]:
    return {variable_id(keras_compat.tf_variable(variable).handle) for variable in variables}


def _is_same(value: Relation) -> bool:
    return isinstance(value, Shared) and not value.degree


def _additive(value: Relation, what: str) -> Relation:
    if isinstance(value, Coupled):
        raise CouplingError(value.reason)
    if not isinstance(value, (Shared, Total)):
        raise CouplingError(f"{what} is not a sum or a mean over the examples")
    return value


def _weighted_sum(target: tf.Tensor, value: Relation, weight: Relation) -> Relation:
    """What a tape differentiates: the sum of the target's elements, times their output gradients."""
    sources, degree = value.sources | weight.sources, value.degree + weight.degree
    if isinstance(value, Coupled) or (isinstance(weight, Shared) and isinstance(value, (Shared, Total))):
        return value.but(sources=sources, degree=degree)
    if type(value) is Rows and type(weight) in (Shared, Rows):
        return Total(sources, degree + 1, named(target.op))
    return Coupled(reason=f"the gradient of {named(target.op)} is not a sum over the examples")
