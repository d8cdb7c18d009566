"""Float32 variables kept beside a model's own: master weights and gradient accumulators."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from castwise.base.tf import tf_compat
from castwise.scale import gradients, replicas
from castwise.scale.state import State


class _Companions:
    """At most one variable for each model variable, stored as `<kind>_<n>` in order of creation."""

    kind: str

    def __init__(self, state: State) -> None:
        self._state = state
        # The variable is kept so that its id is never reused.
        self._keys: dict[int, tuple[str, Any]] = {}

    def key(self, variable: Any) -> str | None:
        return self._keys.get(id(variable), (None,))[0]

    def _add(self, variable: Any, initial: Callable[[], tf.Tensor], **options: Any) -> None:
        key = f"{self.kind}_{len(self._keys)}"
        name = f"{variable.name.rpartition(':')[0]}/{self.kind}"
        with tf.init_scope(), tf.distribute.get_strategy().extended.colocate_vars_with(variable):
            self._state.add(key, initial, name, **options)
        self._keys[id(variable)] = (key, variable)


class Masters(_Companions):
    """Float32 copies of 16-bit variables. The inner optimizer updates these, so its slots are float32 too."""

    kind = "master"

    def build(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            if gradients.is_16_bit(variable.dtype) and not self.key(variable):
                self._add(variable, self._initial_value(variable), constraint=replicas.constraint(variable))

    def _initial_value(self, variable: Any) -> Callable[[], tf.Tensor]:
        if self._state.graph is not None:
            # A session initialises variables in any order. `read` puts the value right.
            return lambda: tf.zeros(variable.shape)
        return lambda: tf.cast(variable.read_value(), tf.float32)

    def target(self, variable: Any) -> Any:
        """The master of `variable`, or itself if it has none."""
        key = self.key(variable)
        return self._state.variables[key] if key else variable

    def read(self, variable: Any) -> tf.Tensor:
        """The master's value, except where someone has since given `variable` another, as loading does."""
        key, value = self.key(variable), variable.read_value()
        if not key:
            return value
        master = self._value(key)
        # Bits are compared because XLA may drop a cast down and up again.
        in_step = tf.equal(*(tf.bitcast(part, tf.int16) for part in (tf.cast(master, value.dtype), value)))
        return tf.compat.v2.where(in_step, master, tf.cast(value, tf.float32))

    def refresh(self, variables: Sequence[Any]) -> list[Any]:
        return [replicas.assign(self.target(v), self.read(v)) for v in variables if self.key(v)]

    def publish(self, variables: Sequence[Any]) -> list[Any]:
        """Rounds the masters into the model's variables."""
        keyed = [(variable, self.key(variable)) for variable in variables]
        return [replicas.assign(v, tf.cast(self._value(key), v.dtype.base_dtype)) for v, key in keyed if key]

    def _value(self, key: str) -> tf.Tensor:
        value = self._state.read(key)
        # Grappler moves a narrowing cast ahead of any mere copy of a reference, and so ahead of the update.
        return tf.maximum(value, value) if tf_compat.is_reference(self._state.variables[key]) else value


class Accumulators(_Companions):
    """Sums of the unscaled gradients since the last update, over all replicas."""

    kind = "accumulator"
    # Whether a step has been built as a graph, which can apply only the sums that there were by then.
    _is_closed = False

    def note_step(self) -> None:
        self._is_closed = self._is_closed or not tf.executing_eagerly()

    def check_in_time(self, variables: Sequence[Any]) -> None:
        late = [variable for variable in variables if not self.key(variable)]
        if late and self._is_closed:
            raise ValueError(
                f"With gradient accumulation, {late[0].name} comes too late: an earlier step would not "
                "train it. Before the first step, call optimizer.build(variables) with all that any step "
                "trains. With a legacy Keras optimizer, give the first step None as their gradients."
            )

    def build(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            if not self.key(variable):
                self._add(variable, lambda v=variable: tf.zeros(v.shape, gradients.wide_type(v.dtype)))  # type: ignore[misc]

    def add(self, variable: Any, grad: Any) -> Any:
        return self._write(variable, self.read(variable) + gradients.dense(grad, variable))

    def read(self, variable: Any) -> tf.Tensor:
        return self._state.read(str(self.key(variable)))

    def clear(self, variable: Any) -> Any:
        return self._write(variable, tf.zeros(variable.shape, gradients.wide_type(variable.dtype)))

    def _write(self, variable: Any, value: tf.Tensor) -> Any:
        return self._state.write({str(self.key(variable)): value})
