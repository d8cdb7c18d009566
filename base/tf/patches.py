"""Every function of TensorFlow or Keras that castwise replaces, and the one way to replace it.

A row is installed by the feature that needs it, when that is first used, so `import castwise` installs only
SESSION_OPENING, which a hand-written config entry needs.
This module loads no TensorFlow, because Keras may run on another backend.
"""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any, Callable, Hashable, NamedTuple

from castwise.base.tf import private_api


class MonkeyPatch(NamedTuple):
    """A row of the table. All the targets that the installed release has are replaced."""

    # Completes "castwise cannot ...".
    purpose: str
    # Each is `module:attributes`, and the last attribute is a regular expression. A module that is empty or
    # starts with a dot is relative to the Keras that `install` is given.
    targets: tuple[str, ...]
    # Whether a release may have none of them.
    is_optional: bool = False


_TF = "tensorflow.python"

# Tracing.
FUNCTION_DEFINITION = MonkeyPatch(
    "rewrite traced functions",
    (
        f"{_TF}.eager.polymorphic_function.atomic_function:from_func_graph",
        f"{_TF}.eager.polymorphic_function.monomorphic_function:_EagerDefinedFunction.__init__",
        f"{_TF}.eager.function:_EagerDefinedFunction.__init__",
    ),
)
TRACE_KEY = MonkeyPatch(
    "tell the traces of a tf.function apart",
    (
        f"{_TF}.eager.polymorphic_function.function_context:make_function_context",
        f"{_TF}.eager.function_context:make_function_context",
        f"{_TF}.eager.function_cache:_make_execution_context",
        f"{_TF}.eager.function:Function._cache_key",
    ),
)
GRAPH_DISMANTLING = MonkeyPatch(
    "keep a function's graph for its callers", (f"{_TF}.framework.func_graph:dismantle_func_graph",)
)

# Exports.
GRAPH_DEF = MonkeyPatch("follow the serialization of a graph", (f"{_TF}.framework.ops:Graph._as_graph_def",))
META_GRAPH = MonkeyPatch(
    "follow the export of a graph", (f"{_TF}.framework.meta_graph:create_meta_graph_def",)
)
SAVED_MODEL = MonkeyPatch(
    "follow the export of a SavedModel", (f"{_TF}.saved_model.save:_build_meta_graph",), is_optional=True
)
FREEZING = MonkeyPatch(
    "follow the freezing of a function",
    (f"{_TF}.framework.convert_to_constants:_construct_concrete_function",),
)

# The runtime.
SESSION_OPENING = MonkeyPatch(
    "change the config of every session", (f"{_TF}.client.session:BaseSession.__init__",)
)
SESSION_RUN = MonkeyPatch("check a session's runs", (f"{_TF}.client.session:BaseSession._do_run",))
SESSION_CALLABLE = MonkeyPatch(SESSION_RUN.purpose, (f"{_TF}.client.session:BaseSession.make_callable",))
SESSION_NATIVE_CALLABLE = MonkeyPatch(
    SESSION_RUN.purpose, (f"{_TF}.client.session:BaseSession._make_callable_from_options",)
)
RUNTIME_START = MonkeyPatch(
    "change the config of the whole process", (f"{_TF}.eager.context:Context.ensure_initialized",)
)
PHYSICAL_DEVICES = MonkeyPatch(
    "let a rank find its GPU by its number", (f"{_TF}.eager.context:Context.list_physical_devices",)
)
KERAS_STEPS = MonkeyPatch(
    "refuse a model on another backend of Keras",
    (":Model.make_(train|test|predict)_function",),
    is_optional=True,
)

# Gradients.
TAPE_GRADIENT = MonkeyPatch(
    "check that a step can be split", (f"{_TF}.eager.backprop:GradientTape.gradient",)
)
TAPE_BACKWARD_PASS = MonkeyPatch(
    "follow a tape's backward pass", (f"{_TF}.eager.imperative_grad:imperative_grad",)
)
GRAPH_BACKWARD_PASS = MonkeyPatch(
    "follow the loss scale through tf.gradients", (f"{_TF}.ops.gradients_util:_GradientsHelper",)
)
EAGER_FAST_PATH = MonkeyPatch(
    "see eager ops before they run",
    (
        f"{_TF}.ops.gen_math_ops:pywrap_tfe.TFE_Py_FastPathExecute",
        f"{_TF}.ops.gen_math_ops:_pywrap_tensorflow.TFE_Py_FastPathExecute",
    ),
)
VARIABLE_WRITES = MonkeyPatch(
    "keep scaled gradients out of variables",
    tuple(
        rf"{_TF}.ops.{module}:(assign|resource_scatter|scatter_(?!nd$)|\w*slice_assign)\w*(?<!fallback)"
        for module in ("gen_array_ops", "gen_resource_variable_ops", "gen_state_ops")
    ),
)
APPLY_GRADIENTS = MonkeyPatch(
    "keep scaled gradients from an optimizer that has no wrapper",
    (
        f"{_TF}.training.optimizer:Optimizer.apply_gradients",
        ":optimizers.Optimizer.apply_gradients",
        ":optimizers.experimental.Optimizer.apply_gradients",
        ":optimizers.legacy.Optimizer.apply_gradients",
    ),
)
KERAS_3_APPLY = MonkeyPatch(APPLY_GRADIENTS.purpose, (":optimizers.Optimizer.apply",), is_optional=True)

# Master weights. These modules are relative to the package that holds Keras's sources.
_H5 = (".legacy.saving.legacy_h5_format", ".saving.legacy.hdf5_format", ".saving.hdf5_format")
_CHECKPOINTS = (f"{_TF}.checkpoint.checkpoint", f"{_TF}.training.tracking.util")
_ASYNC = f"{_TF}.checkpoint.async_checkpoint_helper:AsyncCheckpointHelper"
SAVING = MonkeyPatch(
    "save master weights in place of 16-bit ones",
    (
        ".saving.saving_lib:_save_state",
        *(f"{module}:save_weights_to_hdf5_group" for module in _H5),
        # An export traces the model before TensorFlow saves it.
        ".export.saved_model_export_archive:BaseSavedModelExportArchive.write_out",
        ".export.saved_model:ExportArchive.write_out",
        ".export.export_lib:ExportArchive.write_out",
        ".models.model:Model.export",
        *(f"{module}:TrackableSaver.save" for module in _CHECKPOINTS),
        f"{_ASYNC}.(_write|save)",
        f"{_TF}.saved_model.save:save_and_return_nodes",
    ),
)
LOADING = MonkeyPatch(
    "load master weights in place of 16-bit ones",
    (
        ".saving.saving_lib:_load_state",
        *(f"{module}:load_weights_from_hdf5_group(_by_name)?" for module in _H5),
        *(f"{module}:TrackableSaver.restore" for module in _CHECKPOINTS),
    ),
)
BACKGROUND_SAVING = MonkeyPatch(
    "leave weights alone while a checkpoint's thread saves", (f"{_ASYNC}._async_save",), is_optional=True
)
AUTOCAST_COPY = MonkeyPatch(
    "copy master weights for an asynchronous checkpoint",
    (".mixed_precision.autocast_variable:AutoCastVariable._copy_trackable_to_cpu",),
    is_optional=True,
)
EMA_SWAP = MonkeyPatch(
    "swap 16-bit weights along with their masters",
    (":callbacks.SwapEMAWeights._swap_variables",),
    is_optional=True,
)

_installed: set[Hashable] = set()


def install(
    patch: MonkeyPatch, wrap: Callable[..., Callable[..., Any]], *args: Hashable, keras: Any = None
) -> Callable[[], None]:
    """Replaces each target by `wrap(target, *args)`, unless an earlier call has. Returns what undoes that."""
    originals = {}
    with private_api(patch.purpose):
        for owner, name in find(patch, keras):
            if (owner, name, wrap, args) not in _installed:
                original = originals[owner, name] = getattr(owner, name)
                setattr(owner, name, functools.wraps(original)(wrap(original, *args)))
                _installed.add((owner, name, wrap, args))

    def undo() -> None:
        for (owner, name), original in originals.items():
            setattr(owner, name, original)
            _installed.discard((owner, name, wrap, args))

    return undo


@functools.lru_cache(maxsize=None)
def find(patch: MonkeyPatch, keras: Any = None) -> list[tuple[Any, str]]:
    """The targets that this release has, each as a module or class and an attribute's name."""
    found = []
    for target in patch.targets:
        module, _, attributes = target.partition(":")
        *path, pattern = attributes.split(".")
        try:
            start = importlib.import_module(module, keras and keras.__name__) if module else keras
            owner = functools.reduce(getattr, path, start)
        except (ImportError, AttributeError):
            continue
        found += [(owner, name) for name in dir(owner) if re.fullmatch(pattern, name)]
    if not found and not patch.is_optional:
        raise AttributeError(f"there is no {' or '.join(patch.targets)}")
    return found
