"""A model's own step, run on each part of a batch, with one update for them all."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, NamedTuple

import tensorflow as tf

from castwise.base import notices
from castwise.base.amounts import to_text
from castwise.base.keras import keras_model
from castwise.base.tf import TF1, traced_functions
from castwise.entry import keras_session
from castwise.graph_rewrite.options.checked import Options
from castwise.keras_models.splitting import allocator, collector, sizing
from castwise.keras_models.splitting.batches import Batch
from castwise.keras_models.splitting.parts import CouplingError, Part

_STEPS = ("train_step", "test_step")
_RUNNERS = ("fit", "evaluate", "train_on_batch", "test_on_batch")
# The name of the op that fails when a batch that cannot be split turns out not to fit.
_GUARD = "memory_limit_{}_must_fit_whole"


def check_can_split(model: Any) -> None:
    if TF1 or keras_session.in_use():
        raise ValueError(
            "memory_limit needs TensorFlow 2 with eager execution, where Keras has a train_step. Here, use "
            "smaller batches with LossScaleOptimizer(accumulation_steps=...)."
        )
    for layer in keras_model.layers_of(model):
        if hasattr(layer, "cell") and getattr(layer, "stateful", False):
            raise ValueError(
                f"memory_limit cannot split batches: {layer.name} keeps a state for each example"
            )


class Settings(NamedTuple):
    limit: int
    batch_norm_per_part: bool
    # How the model is lowered.
    options: Options


def limit_memory(model: Any, settings: Settings | None) -> None:
    """Sets the limit of the model's training and test steps, or lifts it."""
    for name in _STEPS:
        step: Any = getattr(model, name, None)
        if isinstance(step, _SplitStep):
            step = vars(model)[name] = step.whole
        if settings:
            vars(model)[name] = _SplitStep(model, step, name, settings)
    for name in _RUNNERS if settings else ():
        if not hasattr(getattr(model, name), "explains_refusals"):
            vars(model)[name] = _explaining_refusals(model, getattr(model, name))


def _explaining_refusals(model: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """A running graph can raise only TensorFlow's own errors."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except tf.errors.OpError as error:
            for name in _STEPS:
                if _GUARD.format(name) in error.message:
                    raise ValueError(getattr(model, name).refusal) from None
            raise

    vars(run)["explains_refusals"] = True
    return run


class _SplitStep:
    def __init__(self, model: Any, whole: Callable[[Any], Any], name: str, settings: Settings) -> None:
        self.whole = whole
        self.refusal = ""
        self._model = model
        self._name = name
        self._trains = name == "train_step"
        self._settings = settings
        # By the batch's shapes, what runs an eager step, and what it was traced with.
        self._eager: dict[str, tuple[Callable[..., Any] | None, Any]] = {}

    def __call__(self, data: Any) -> Any:
        # AutoGraph is to leave our code alone, and still treat the model's as its caller wanted.
        wanted = traced_functions.autograph_status()
        return tf.autograph.experimental.do_not_convert(self._run)(data, wanted)

    def _run(self, data: Any, autograph_status: Any) -> Any:
        with autograph_status:
            batch = Batch(data)
            if not tf.executing_eagerly():
                part_size = self._part_size(batch)
                return self.whole(data) if _is_whole(batch, part_size) else self._in_parts(batch, part_size)
            key = str([tensor.shape for tensor in batch.tensors])
            if key not in self._eager or list(map(id, self._eager[key][1])) != list(
                map(id, self._compiled())
            ):
                self._eager[key] = self._traced(batch), self._compiled()
            traced = self._eager[key][0]
            return traced(*batch.tensors) if traced else self.whole(data)

    def _compiled(self) -> list[Any]:
        return [self._model.optimizer, *self._model.metrics, *self._model.trainable_weights]

    def _traced(self, batch: Batch) -> Callable[..., Any] | None:
        """The parts of an eager step run as a graph, since only a graph shows what couples examples."""
        part_size = self._part_size(batch)
        if _is_whole(batch, part_size):
            return None
        run = tf.function(
            lambda *rows: self._in_parts(Batch(batch.holding(rows)), part_size), autograph=False
        )
        return run.get_concrete_function(*batch.tensors)

    def _part_size(self, batch: Batch) -> Any:
        # Keras also builds its losses and metrics in this first trace.
        _, (gradients, _, _) = sizing.trace(self._step, batch, [tensor.shape for tensor in batch.tensors])
        sums = sum((grad.shape.num_elements() or 0) * grad.dtype.size for grad in gradients)
        sizer = sizing.Sizer(self._results, batch, self._settings.options, self._settings.limit, sums)
        if sizer.example is None and getattr(self._model, "jit_compile", False):
            raise ValueError("memory_limit with jit_compile needs examples of one shape: pad them to it")
        return sizer.part_size()

    def _announce(self, batch: Batch, part_size: Any) -> None:
        limit = f"memory_limit {to_text(self._settings.limit)}"
        if isinstance(part_size, int):
            notices.info_once(f"{limit}: a batch of {batch.size} runs in parts of at most {part_size}")
            size = sum(tensor.shape.num_elements() * (tensor.dtype.size or 0) for tensor in batch.tensors)
            if size > self._settings.limit / 2:
                notices.warn_once(f"{limit} may be exceeded: the batch itself takes {to_text(size)}")
        else:
            notices.info_once(f"{limit}: a batch that does not fit runs in parts")

    def _in_parts(self, batch: Batch, part_size: Any) -> dict[str, Any]:
        try:
            statistics_of = self._statistics_function(batch)
        except CouplingError as coupling:
            self.refusal = (
                f"memory_limit cannot split this batch and keep its result: {coupling}. Change the step, or "
                "raise the limit or lower the batch size so that a batch fits whole."
            )
            if isinstance(part_size, int):
                raise ValueError(self.refusal) from coupling.__cause__
            return self._whole_if_it_fits(batch, part_size)
        allocator.return_large_blocks(self._settings.limit)
        self._announce(batch, part_size)
        model = self._model
        trained: list[Any] = []
        keys: list[str] = []
        statistics = batch.sum_over_parts(part_size, statistics_of) if statistics_of else {}
        scale = collector.current_scale(model.optimizer) if self._trains else 1.0

        def run(rows: list[tf.Tensor], share: tf.Tensor, is_last: tf.Tensor) -> Any:
            part, gradients, trained[:], logs = self._part(batch, rows, share, is_last, scale)
            part.use(statistics)
            keys[:] = logs
            return gradients, list(logs.values())

        gradients, logs = batch.sum_over_parts(part_size, run, after=statistics)
        if gradients:
            collector.apply_scaled(model.optimizer, gradients, trained)
        results = keras_model.logs_over_replicas(model)
        return {key: results.get(key, log) for key, log in zip(keys, logs)}

    def _statistics_function(self, batch: Batch) -> Callable[..., Any] | None:
        """Tries the step on a part. Gives what computes a part's terms of its statistics, if it has any."""
        terms: dict[int, tf.Tensor] = {}

        def trial(share: tf.Tensor, *rows: tf.Tensor) -> None:
            # By its usual name, Keras 2 would take this for a session's graph, and keep its losses for good.
            tf.compat.v1.get_default_graph().name = "castwise_trial"
            with _needing_no_static_size():
                terms.update(self._part(batch, rows, share, tf.constant(True), 1.0)[0].statistics())

        specs = [tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in batch.tensors]
        traced = tf.compat.v1.wrap_function(trial, [tf.TensorSpec([]), *specs])
        if not terms:
            return None
        # Pruning leaves what the masks need, and no write to a variable.
        pruned = traced.prune(traced.inputs[: 1 + len(specs)], list(terms.values()))
        return lambda rows, share, _: dict(zip(terms, pruned(share, *rows)))

    def _whole_if_it_fits(self, batch: Batch, capacity: tf.Tensor) -> Any:
        """XLA drops assertions, so this asks for a row too many instead."""
        rows = batch.part(0, batch.size + tf.cast(batch.size > capacity, tf.int32), _GUARD.format(self._name))
        with tf.control_dependencies(rows):
            return self.whole(
                batch.holding([tf.ensure_shape(x, y.shape) for x, y in zip(rows, batch.tensors)])
            )

    def _part(self, batch: Batch, rows: Any, share: tf.Tensor, is_last: tf.Tensor, scale: Any) -> Any:
        # This is made before the analysis starts, which takes it for a constant.
        factor = scale * share
        part = Part(self._model, rows, share, is_last, self._settings.batch_norm_per_part)
        with part.following():
            data = batch.holding(part.rows)
            gradients, variables, logs = self._step(data, factor, batch.static_size, part.note_update)
        gradients, logs = part.finish(gradients, logs)
        return part, gradients, variables, logs

    def _step(
        self, data: Any, factor: Any = 1.0, batch_size: int | None = None, on_update: Any = list
    ) -> tuple[list[tf.Tensor], list[Any], dict[str, Any]]:
        """The model's step without its update: the gradients times `factor`, their variables and the logs."""
        model = self._model
        stand_in = collector.Collector(model.optimizer, factor, on_update)
        with keras_model.replaced(model, "optimizer", stand_in), keras_model.metrics_for_parts(
            model, batch_size
        ):
            logs = self.whole(data)
        gradients, variables = stand_in.collected() if self._trains and model.trainable_weights else ([], [])
        return gradients, variables, logs

    def _results(self, data: Any) -> list[Any]:
        """The gradients and logs, and the writes to metrics and statistics, which no tensor waits for."""
        gradients, _, logs = self._step(data)
        operations = tf.compat.v1.get_default_graph().get_operations()
        writes = (op for op in operations if op.type.startswith("Assign"))
        return [*gradients, *(tf.cast(log, tf.float32) for log in logs.values()), *writes]


@contextlib.contextmanager
def _needing_no_static_size() -> Iterator[None]:
    """The step has been traced on the batch itself, so what fails on a part misses its static size."""
    try:
        yield
    except (TypeError, ValueError) as error:
        reason = "the step fails on a batch of unknown size, so write tf.shape(x)[0] for x.shape[0]"
        raise CouplingError(reason) from error


def _is_whole(batch: Batch, part_size: Any) -> bool:
    return isinstance(part_size, int) and part_size >= batch.size
