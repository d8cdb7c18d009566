"""Variables for `sess.run` programs, which build `init` and checkpoints without knowing of them.

They are reference variables, because only those can be fetched by name, as in `sess.run("loss_scale:0")`.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Sequence

import tensorflow as tf
from tensorflow.python.training.saver import BulkSaverBuilder
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec

from castwise.base.tf import VERSION, tf_compat
from castwise.base.tf.tf_compat import v1


def initialise_if_needed(variable: Any) -> tf.Tensor:
    return tf_compat.run_if(
        tf.logical_not(v1.is_variable_initialized(variable)), lambda: variable.assign(variable.initial_value)
    )


def join_earlier_initialisers(readiness: Sequence[tf.Tensor]) -> None:
    """Adds `readiness` to each `init` and each `Saver` restore that the graph has so far."""
    initialisers = {variable.initializer for variable in v1.global_variables()}
    for op in v1.get_default_graph().get_operations():
        if op.type != "NoOp":
            continue
        if op.name.endswith("/restore_all") or not initialisers.isdisjoint(op.control_inputs):
            for ready in readiness:
                tf_compat.also_run(op, ready.op)


def make_optional(variable: Any) -> None:
    """Lets a `Saver` restore a checkpoint that lacks `variable`, which then takes its initial value."""
    base: type = type(variable)
    variable.__class__ = _optional_class(base)


@functools.lru_cache(maxsize=None)
def _optional_class(base: type) -> type:
    return type(base.__name__, (_Optional, base, SaveableObject), {})


class _Optional:
    """A variable that is its own `SaveableObject`, the only hook that `Saver` offers."""

    op: tf.Operation
    initial_value: tf.Tensor
    _variable: tf.Tensor

    @property
    def specs(self) -> list[SaveSpec]:
        # `Saver` asks this one question both to save and to restore, and restores everything with one op,
        # which fails on a missing key. Only the caller tells the two apart. That op needs a key, though.
        caller = sys._getframe(1)
        if (
            caller.f_code.co_name in ("bulk_restore", "_AddRestoreOps")
            and isinstance(caller.f_locals["self"], BulkSaverBuilder)
            and not all(isinstance(saveable, _Optional) for saveable in caller.f_locals["saveables"])
        ):
            return []
        return [SaveSpec(self._variable, "", self.op.name)]

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> tf.Tensor:
        if restored_tensors:
            return v1.assign(self._variable, restored_tensors[0])
        prefix = sys._getframe(1).f_locals["filename_tensor"]
        key, dtype = self.op.name, self._variable.dtype.base_dtype

        def load() -> tf.Tensor:
            with tf.device("/cpu:0"):
                (value,) = tf.raw_ops.RestoreV2(
                    prefix=prefix, tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
                )
            return v1.assign(self._variable, value)

        with tf_compat.after(v1.assign(self._variable, self.initial_value)):
            return tf_compat.run_if(_holds(prefix, key, dtype), load)

    # `tf.train.Checkpoint` chooses its own keys, so it must not see a `SaveableObject`.
    def _gather_saveables_for_checkpoint(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": self._variable}

    # Earlier, a reference variable has no `_restore_from_tensors` to go with it.
    if VERSION >= (2, 12):
        _serialize_to_tensors = _gather_saveables_for_checkpoint


def _holds(prefix: tf.Tensor, key: str, dtype: tf.DType) -> tf.Tensor:
    """Whether a checkpoint has `key`, in stock ops, so that an exported graph restores without castwise.

    An entry of the index is three varints (how much of the previous key it repeats, the length of the rest
    and that of the value), the rest of the key, and a value that begins with the type. A chance match only
    brings back TensorFlow's usual error for a missing key.
    """

    def varint(number: int) -> str:
        return rf"\x{number:02x}" if number < 128 else r"\C\C"

    entries = "|".join(
        rf"{varint(shared)}{varint(len(key) - shared)}\C\Q{key[shared:]}\E" for shared in range(len(key))
    )
    with tf.device("/cpu:0"):
        index = tf.io.read_file(tf.strings.join([prefix, ".index"]))
        return tf.strings.regex_full_match(index, rf"\C*(?:{entries})\x08{varint(dtype.as_datatype_enum)}\C*")
