"""A model's own step, run on each part of a batch, with one update for them all."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import tensorflow as tf

from castwise.base import notices
from castwise.base.amounts import to_text
from castwise.base.keras import keras_model
from castwise.base.tf import TF1, traced_functions
from castwise.entry import keras_session
from castwise.graph_rewrite.options.checked import Options
from castwise.keras_models.splitting import allocator, collector, coupling, losses, sizing
from castwise.keras_models.splitting.batches import Batch

_STEPS = ("train_step", "test_step")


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


def limit_memory(model: Any, options: Options, limit: int | None) -> None:
    """Sets the limit of the model's training and test steps, or lifts it. `options` say how it is lowered."""
    for name in _STEPS:
        step: Any = getattr(model, name, None)
        if isinstance(step, _SplitStep):
            step = vars(model)[name] = step.whole
        if limit is not None:
            vars(model)[name] = _SplitStep(model, step, name == "train_step", options, limit)


class _Part(NamedTuple):
    gradients: list[tf.Tensor]
    variables: list[Any]
    # The step's logs, times the part's share.
    logs: dict[str, tf.Tensor]
    updated_metrics: list[Any]
    divisors: dict[int, tf.Tensor]


class _SplitStep:
    def __init__(
        self, model: Any, whole: Callable[[Any], Any], trains: bool, options: Options, limit: int
    ) -> None:
        self.whole = whole
        self._model = model
        self._trains = trains
        self._options = options
        self._limit = limit
        # Only an eager step comes here more than once for a shape.
        self._eager_sizes: dict[str, tuple[Any, bool]] = {}

    def __call__(self, data: Any) -> Any:
        # AutoGraph is to leave our code alone, and still treat the model's as its caller wanted.
        wanted = traced_functions.autograph_status()
        return tf.autograph.experimental.do_not_convert(self._run)(data, wanted)

    def _run(self, data: Any, autograph_status: Any) -> Any:
        with autograph_status:
            batch = Batch(data)
            if tf.executing_eagerly():
                key = str([tensor.shape for tensor in batch.tensors])
                plan = self._eager_sizes[key] = self._eager_sizes.get(key) or self._plan(batch)
            else:
                plan = self._plan(batch)
            return self.whole(data) if _is_whole(batch, plan[0]) else self._in_parts(batch, *plan)

    def _plan(self, batch: Batch) -> tuple[Any, bool]:
        """The size of a part, and whether a loss has a divisor that takes a pass of its own."""
        model, shapes = self._model, [tensor.shape for tensor in batch.tensors]
        # Keras builds its losses and metrics in the first step.
        was_built = keras_model.losses_are_built(model)
        _, first = sizing.trace(self._part, batch, shapes)
        sums = sum((grad.shape.num_elements() or 0) * grad.dtype.size for grad in first.gradients)
        sizer = sizing.Sizer(self._results, batch, self._options, self._limit, sums)
        if sizer.example is None and getattr(model, "jit_compile", False):
            raise ValueError("memory_limit with jit_compile needs examples of one shape: pad them to it")
        part_size = sizer.part_size()
        if _is_whole(batch, part_size):
            return part_size, False
        allocator.return_large_blocks(self._limit)
        has_divisors = bool((first if was_built else sizing.trace(self._part, batch, shapes)[1]).divisors)
        self._announce(batch, part_size)
        for reason in coupling.reasons(model, batch, has_divisors) if self._trains else ():
            notices.warn_once(f"under memory_limit, a split batch may train differently: {reason}")
        return part_size, has_divisors

    def _announce(self, batch: Batch, part_size: Any) -> None:
        limit = f"memory_limit {to_text(self._limit)}"
        if isinstance(part_size, int):
            notices.info_once(f"{limit}: a batch of {batch.size} runs in parts of at most {part_size}")
            size = sum(tensor.shape.num_elements() * (tensor.dtype.size or 0) for tensor in batch.tensors)
            if size > self._limit / 2:
                notices.warn_once(f"{limit} may be exceeded: the batch itself takes {to_text(size)}")
        else:
            notices.info_once(f"{limit}: a batch that does not fit runs in parts")

    def _in_parts(self, batch: Batch, part_size: Any, has_divisors: bool) -> dict[str, Any]:
        model = self._model
        parts: list[_Part] = []
        divisors = losses.batch_divisors(model, batch, part_size) if has_divisors else {}
        scale = collector.current_scale(model.optimizer) if self._trains else 1.0

        def run(data: Any, examples: Any) -> Any:
            share = tf.cast(examples, tf.float32) / tf.cast(batch.size, tf.float32)
            part = self._part(data, examples, share, scale, divisors)
            parts[:] = [part]
            return part.gradients, part.logs

        gradients, logs = batch.sum_over_parts(part_size, run, after=divisors)
        if gradients:
            collector.apply_scaled(model.optimizer, gradients, parts[0].variables)
        results = keras_model.logs_of(parts[0].updated_metrics)
        return {key: results.get(key, logs[key]) for key in parts[0].logs}

    def _part(
        self,
        data: Any,
        examples: Any = 1,
        share: Any = 1.0,
        scale: Any = 1.0,
        divisors: Mapping[int, tf.Tensor] | None = None,
    ) -> _Part:
        model = self._model
        found: dict[int, tf.Tensor] = {}
        stand_in = collector.Collector(model.optimizer, scale * share)
        with keras_model.replaced(model, "optimizer", stand_in), losses.of_part(
            model, share, divisors or {}, found
        ), keras_model.metrics_watched(model, examples) as updated:
            logs = self.whole(data)
        gradients, variables = stand_in.collected() if self._trains and model.trainable_weights else ([], [])
        shares = {key: tf.cast(value, tf.float32) * share for key, value in logs.items()}
        return _Part(gradients, variables, shares, updated, found)

    def _results(self, data: Any) -> list[Any]:
        """The gradients and logs, and the writes to metrics and statistics, which no tensor waits for."""
        part = self._part(data)
        operations = tf.compat.v1.get_default_graph().get_operations()
        return [
            *part.gradients,
            *part.logs.values(),
            *(op for op in operations if op.type.startswith("Assign")),
        ]


def _is_whole(batch: Batch, part_size: Any) -> bool:
    return isinstance(part_size, int) and part_size >= batch.size
