"""What runs inside one of speed.py's processes: one variant of one model."""

from __future__ import annotations

import importlib
import itertools
import logging
import time
from typing import Any, Callable

import awkward_workloads
import checking
import gpu_workloads
import keras
import numpy as np
import tensorflow as tf
import transformer_workloads
import workloads
from memory import peak_resident
from speed_variants import AWKWARD, GPU, HUGGING_FACE, KERAS, LONG, LONG_MODEL, VARIANTS, Variant

_OUTPUTS_COMPARED = 4096


class Subject:
    """speed.py calls these methods by name, through a pipe."""

    def survey(self) -> dict[str, Any]:
        """Also compiles castwise's libraries, which is done once per machine and not in each first step."""
        from castwise.graph_rewrite.devices import device
        from castwise.ops import loader

        loader.build_all()
        loader.fusion()
        gpu = device.local_gpu()
        fastest = gpu or device.local_cpu()
        families = {
            KERAS: [name for name in workloads.BY_NAME if name != LONG_MODEL],
            HUGGING_FACE: list(transformer_workloads.BY_NAME),
            LONG: [LONG_MODEL],
            AWKWARD: list(awkward_workloads.BY_NAME),
            GPU: list(gpu_workloads.BY_NAME),
        }
        return {
            "device": fastest.description,
            "has_gpu": gpu is not None,
            "has_bfloat16": "bfloat16" in fastest.fast,
            "versions": f"TensorFlow {tf.__version__}, Keras {keras.__version__}",
            "families": families,
        }

    def build(self, model_name: str, variant_name: str, known_batch: bool = False) -> None:
        variant = VARIANTS[variant_name]
        library = importlib.import_module(
            "tf_keras" if model_name in transformer_workloads.BY_NAME else "keras"
        )
        library.utils.set_random_seed(0)
        optimizer = _set_up(variant, library)
        train, infer = steps(model_name, optimizer, variant.xla, known_batch)
        self._tasks: dict[str, Callable[[], np.ndarray]] = {
            "training": lambda: train().numpy(),
            "inference": lambda: infer().numpy(),
        }

    def first_call(self, task: str) -> tuple[float, list[float]]:
        """Its seconds, tracing and optimising included, and its result."""
        start = time.perf_counter()
        result = self._tasks[task]()
        return time.perf_counter() - start, np.ravel(result)[:_OUTPUTS_COMPARED].tolist()

    def time(self, task: str, at_least: float) -> tuple[float, bool]:
        """The mean seconds of as many calls as fill `at_least`, and whether the last result was finite."""
        calls, start = 0, time.perf_counter()
        while True:
            result = self._tasks[task]()
            calls += 1
            seconds = time.perf_counter() - start
            if seconds >= at_least:
                return seconds / calls, bool(np.isfinite(np.float32(result)).all())

    def checks(self, task: str, count: int) -> tuple[Any, ...]:
        return tuple(checking.measure(self._tasks[task], count))

    def peak(self) -> int:
        """The most bytes that the whole process has held."""
        return peak_resident()


def steps(
    name: str, optimizer: Any, xla: bool, known_batch: bool
) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The functions that `fit` and `predict` call for each batch of a `tf.data.Dataset`."""
    if name in transformer_workloads.BY_NAME:
        model, inputs, labels = transformer_workloads.BY_NAME[name]()
        model.build_in_name_scope()
        model.compile(optimizer, jit_compile=xla)
        examples = {**inputs, "labels": labels}
    else:
        model, inputs, labels = {**workloads.BY_NAME, **awkward_workloads.BY_NAME, **gpu_workloads.BY_NAME}[
            name
        ]()
        is_regression = labels.dtype.kind == "f"
        loss = "mse" if is_regression else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, jit_compile=xla, auto_scale_loss=False)
        examples = (inputs, labels)
    optimizer.build(model.trainable_variables)
    model.make_train_function()
    model.make_predict_function()

    def batches(data: Any) -> Any:
        # Copying each batch to a GPU would take as long as a compiled step.
        if name in gpu_workloads.BY_NAME:
            return itertools.repeat(tf.nest.map_structure(tf.identity, data))
        return iter(tf.data.Dataset.from_tensor_slices(data).batch(len(labels), known_batch).cache().repeat())

    training, inference = batches(examples), batches(inputs)
    if not isinstance(model, keras.Model):
        return lambda: model.train_function(training)["loss"], lambda: model.predict_function(inference)[
            "logits"
        ]
    # Keras 3 takes the batch out first, and so would trace its steps for that batch's size.
    return (
        tf.function(lambda: model.train_function([next(training)])["loss"]),
        tf.function(lambda: model.predict_function([(next(inference),)])),
    )


def _set_up(variant: Variant, library: Any) -> Any:
    """Switches the variant on for this process, and returns its optimizer."""
    if variant.tensorflow_pass:
        for_cpu = "" if tf.config.list_physical_devices("GPU") else "_onednn_bfloat16"
        tf.config.optimizer.set_experimental_options({f"auto_mixed_precision{for_cpu}": True})
    if variant.keras_policy:
        library.mixed_precision.set_global_policy(variant.keras_policy)
    if not variant.precision_mode:
        return library.optimizers.Adam()

    import castwise

    logging.getLogger("castwise").setLevel(logging.ERROR)
    castwise.enable(
        variant.precision_mode, target=variant.target, skip_stages=variant.skip_stages, verify=variant.verify
    )
    optimizer = castwise.FusedAdam(keras=library) if variant.fused_adam else library.optimizers.Adam()
    return castwise.LossScaleOptimizer(optimizer) if variant.loss_scaling else optimizer
