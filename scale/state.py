"""The variables that loss scaling keeps, by the names under which they are stored."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import tensorflow as tf

from castwise.base.tf import session_variable, tf_compat
from castwise.base.tf.tf_compat import v1
from castwise.scale import replicas


class State:
    """Named variables of the current graph, or of the eager context.

    With `for_session`, and outside functions and strategies, they initialise themselves and may be missing
    from a checkpoint.
    """

    def __init__(self, for_session: bool) -> None:
        self.graph = tf_compat.session_graph()
        self.variables: dict[str, Any] = {}
        self._references = (
            for_session
            and self.graph is not None
            and not tf_compat.in_function()
            and not tf.distribute.has_strategy()
        )
        # A GPU cannot hold an int32 resource variable, which breaks XLA there.
        self.counter_type = tf.int32 if self._references else tf.int64
        self._ready: dict[str, tf.Tensor] = {}
        self._unjoined: list[tf.Tensor] = []
        self._fetches: dict[str, tf.Tensor] = {}

    def is_current(self) -> bool:
        return self.graph is tf_compat.session_graph()

    def add(self, key: str, initial: Callable[[], tf.Tensor], name: str = "", **options: Any) -> Any:
        """Creates the variable `key`. Call `finish` after the last one."""
        with tf.init_scope(), tf_compat.name_scope(""):
            variable = v1.Variable(
                initial,
                name=name or key,
                trainable=False,
                use_resource=not self._references,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
                **options,
            )
            if self._references and tf_compat.is_reference(variable):
                session_variable.make_optional(variable)
                with tf_compat.name_scope(variable.op.name):
                    self._ready[key] = session_variable.initialise_if_needed(variable)
                self._unjoined.append(self._ready[key])
        self.variables[key] = variable
        return variable

    def add_counters(self, *keys: str) -> None:
        for key in keys:
            self.add(key, lambda: tf.zeros([], self.counter_type))

    def finish(self) -> None:
        if self._unjoined:
            session_variable.join_earlier_initialisers(self._unjoined)
            self._unjoined = []

    def read(self, key: str) -> tf.Tensor:
        variable = self.variables[key]
        if key not in self._ready:
            return tf.convert_to_tensor(variable.read_value())
        if tf_compat.in_function():
            raise ValueError(
                f"`{variable.op.name}` was created outside the function or loop that now uses it. Create the "
                "loss scale manager and its optimizer inside, or call tf.compat.v1.disable_control_flow_v2()."
            )
        with tf_compat.after(self._ready[key]):
            # A plain read shares the variable's memory, and would change along with it.
            return tf.raw_ops.Snapshot(input=variable.read_value())

    def write(self, values: Mapping[str, Any]) -> list[Any]:
        return [replicas.assign(self.variables[key], value) for key, value in values.items()]

    def fetchable(self, key: str, build: Callable[[], tf.Tensor]) -> tf.Tensor:
        """`build()`, but built only once for a session, whose graph may be finalized or out of scope."""
        if self.graph is None or tf_compat.in_function():
            return build()
        with self.graph.as_default():
            if tf_compat.is_ordered():
                return build()
        return self.prepare_fetch(key, build)

    def prepare_fetch(self, key: str, build: Callable[[], tf.Tensor]) -> tf.Tensor:
        if self.graph is not None and key not in self._fetches:
            with self.graph.as_default(), tf.control_dependencies(None):
                self._fetches[key] = build()
        return self._fetches.get(key)
