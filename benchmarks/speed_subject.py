"""What runs inside one of speed.py's processes: one variant of one model."""

from __future__ import annotations

import logging
import time
from typing import Any, Callable

import keras
import numpy as np
import tensorflow as tf
import workloads
from speed_variants import VARIANTS, Variant


class Subject:
    """speed.py calls these methods by name, through a pipe."""

    def survey(self) -> dict[str, Any]:
        """Also compiles castwise's libraries, which is done once per machine and not in each first step."""
        from castwise.graph_rewrite import device
        from castwise.ops import loader

        loader.build_all()
        loader.fusion()
        cpu = device.local_cpu()
        return {
            "cpu": cpu.description,
            "has_bfloat16": "bfloat16" in cpu.fast,
            "versions": f"TensorFlow {tf.__version__}, Keras {keras.__version__}",
            "models": list(workloads.BY_NAME),
        }

    def build(self, model_name: str, variant_name: str) -> None:
        variant = VARIANTS[variant_name]
        keras.utils.set_random_seed(0)
        optimizer = _set_up(variant)
        model, inputs, labels = workloads.BY_NAME[model_name]()
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        optimizer.build(model.trainable_variables)
        x, y = tf.constant(inputs), tf.constant(labels)
        train = tf.function(lambda x, y: model.train_step((x, y))["loss"], jit_compile=variant.xla)
        infer = tf.function(lambda x: model(x, training=False), jit_compile=variant.xla)
        self._tasks: dict[str, Callable[[], np.ndarray]] = {
            "training": lambda: train(x, y).numpy(),
            "inference": lambda: infer(x).numpy(),
        }

    def first_call(self, task: str) -> tuple[float, list[float]]:
        """Its seconds, tracing and optimising included, and its result."""
        start = time.perf_counter()
        result = self._tasks[task]()
        return time.perf_counter() - start, np.ravel(result).tolist()

    def time(self, task: str, at_least: float) -> tuple[float, bool]:
        """The mean seconds of as many calls as fill `at_least`, and whether the last result was finite."""
        calls, start = 0, time.perf_counter()
        while True:
            result = self._tasks[task]()
            calls += 1
            seconds = time.perf_counter() - start
            if seconds >= at_least:
                return seconds / calls, bool(np.isfinite(result).all())


def _set_up(variant: Variant) -> Any:
    """Switches the variant on for this process, and returns its optimizer."""
    if variant.tensorflow_pass:
        tf.config.optimizer.set_experimental_options({"auto_mixed_precision_onednn_bfloat16": True})
    if variant.keras_policy:
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    if not variant.precision_mode:
        return keras.optimizers.Adam()

    import castwise
    from castwise.graph_rewrite import fusion

    logging.getLogger("castwise").setLevel(logging.ERROR)
    if not variant.fusion:
        fusion.apply = lambda draft: None
    castwise.enable(variant.precision_mode, target=variant.target)
    optimizer = castwise.FusedAdam() if variant.fused_adam else keras.optimizers.Adam()
    return castwise.LossScaleOptimizer(optimizer) if variant.loss_scaling else optimizer
