"""Graph building that works alike in sessions, in `tf.function` and eagerly, on every TensorFlow version."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator, TypeVar, cast

import tensorflow as tf
from tensorflow.python.framework import ops as framework_ops
from tensorflow.python.ops import control_flow_util

v1 = tf.compat.v1
F = TypeVar("F", bound=Callable[..., Any])


def untranslated(function: F) -> F:
    """Keeps AutoGraph from rewriting `function` and what it calls, which only slows tracing."""
    return cast(F, tf.autograph.experimental.do_not_convert(function))


def session_graph() -> tf.Graph | None:
    """The graph that owns new variables, or None in a program that executes eagerly."""
    if framework_ops.executing_eagerly_outside_functions():
        return None
    with tf.init_scope():
        return v1.get_default_graph()


def in_function() -> bool:
    return not tf.executing_eagerly() and v1.get_default_graph().building_function


def is_from_here(tensor: tf.Tensor) -> bool:
    """Whether the tensor belongs to the function being traced, or is eager in eager code."""
    graph = None if isinstance(tensor, framework_ops.EagerTensor) else tensor.graph
    return graph is (None if tf.executing_eagerly() else v1.get_default_graph())


def is_ordered() -> bool:
    """Whether an op built now would run at a set point: in a function, branch or loop, or after other ops."""
    graph = v1.get_default_graph()
    return in_function() or bool(graph._get_control_flow_context() or graph._control_dependencies_stack)


def is_reference(variable: Any) -> bool:
    return variable.dtype != variable.dtype.base_dtype


def is_handle(tensor: Any) -> bool:
    """Whether the tensor is a resource handle or a reference to a variable."""
    return isinstance(tensor, tf.Tensor) and (tensor.dtype == tf.resource or is_reference(tensor))


def handle_of(value: Any) -> Any:
    """A resource variable's handle, or a reference variable's tensor. Anything else is returned as it is."""
    return getattr(value, "handle", getattr(value, "_variable", value))


def whole(variable: Any) -> Any:
    """The distributed variable of which `variable` is one replica's copy, or else `variable`."""
    for holder in (variable, vars(variable).get("_handle", variable)):
        if hasattr(holder, "_distributed_container"):
            return holder._distributed_container()
    return variable


def after(*results: Any) -> ContextManager[Any]:
    """Orders new ops after `results`, which a session does not do by itself."""
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    return tf.control_dependencies(_operations(results))


def group(*results: Any, name: str | None = None) -> tf.Operation | None:
    return None if tf.executing_eagerly() else tf.group(_operations(results), name=name)


def _operations(results: Any) -> list[tf.Operation]:
    strategy = tf.distribute.get_strategy()
    found = []
    for result in tf.nest.flatten(results):
        for local in () if result is None else strategy.experimental_local_results(result):
            found.append(local if isinstance(local, tf.Operation) else local.op)
    return found


def run_if(condition: tf.Tensor, action: Callable[[], Any]) -> tf.Tensor:
    """Runs the ops that `action` returns only if `condition` holds. The result waits for them."""
    scope = "" if tf.executing_eagerly() else v1.get_default_graph().get_name_scope()

    def branch() -> tf.Tensor:
        # Slots are named after the current scope, and checkpoints must not depend on there being a branch.
        with name_scope(scope), after(action()):
            return tf.constant(True)

    with _inline_branches():
        return tf.cond(condition, branch, lambda: tf.constant(False))


def name_scope(scope: str) -> ContextManager[Any]:
    """Re-enters the absolute name scope `scope`."""
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    return v1.get_default_graph().name_scope(scope and scope + "/")


@contextlib.contextmanager
def _inline_branches() -> Iterator[None]:
    # A branch that is a function cannot assign to a reference variable. Inside a `tf.function`, TensorFlow
    # ignores this switch.
    if tf.executing_eagerly() or in_function() or not control_flow_util.ENABLE_CONTROL_FLOW_V2:
        yield
        return
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
    try:
        yield
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = True


def also_run(operation: tf.Operation, addition: tf.Operation) -> None:
    """Makes an op that is already in the graph run `addition` too."""
    operation._add_control_input(addition)


def track(owner: Any, child: Any, name: str) -> None:
    """Adds `child` to `owner`'s checkpoint dependencies."""
    owner._track_trackable(child, name, overwrite=True)


def complete(optimizer: Any) -> None:
    """Adds the attributes that a `tf.train` optimizer's base constructor would have set."""
    # Some `tf.train` optimizers that wrap another never run their base's constructor.
    for name, value in vars(v1.train.Optimizer(False, type(optimizer).__name__)).items():
        if not hasattr(optimizer, name):
            vars(optimizer)[name] = value


class CheckpointedAsInner:
    """A wrapper whose keys in a checkpoint are those of its `_inner`."""

    _inner: Any

    @property
    def _trackable(self) -> Any:
        """The object that is checkpointed. Keras's own wrapper, a base of ours, needs it in some releases."""
        return self._inner

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner._trackable_children(*args, **kwargs)

    def _lookup_dependency(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner._lookup_dependency(*args, **kwargs)

    @property
    def _checkpoint_dependencies(self) -> Any:
        return self._inner._checkpoint_dependencies


def allows_branches_in_replicas(strategy: tf.distribute.Strategy) -> bool:
    return not getattr(strategy.extended, "_use_merge_call", lambda: True)()
