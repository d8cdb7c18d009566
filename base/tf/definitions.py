"""The functions that TensorFlow defines from traces, behind one interface for every release.

Each function that tf.function defines passes through one constructor, the forward and backward
functions of a gradient included. Rewriting there comes after automatic differentiation, so
gradients, custom ones too, are derived from the float32 program and then planned like any other op.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context

from castwise.base.tf import VERSION, Shape, private_api, tracing
from castwise.base.tf.internals import held_by, shape_of

# From 2.13 on, only the eager runtime holds a function's definition.
_IS_ATOMIC = VERSION >= (2, 13)
_HOME = "tensorflow.python.eager." + (
    "polymorphic_function.atomic_function"
    if _IS_ATOMIC
    else "polymorphic_function.monomorphic_function"
    if VERSION >= (2, 11)
    else "function"
)
_REWRITE = "rewrite traced functions"

Around = Callable[[str, Sequence[Any], Callable[[Sequence[Any]], Any]], Any]


class Traced:
    """A function that TensorFlow has just defined and that nothing has called yet."""

    def __init__(self, function: Any, graph: tf.Graph, attributes: dict[str, Any]) -> None:
        self.graph = graph
        self._function = function
        self._attributes = attributes

    @property
    def name(self) -> str:
        return str(tf.compat.as_str(self._function.name))

    @property
    def definition(self) -> FunctionDef:
        return self._function.definition

    @property
    def must_compile(self) -> bool:
        return tracing.asks_for_xla(self._attributes)

    @property
    def is_for_dataset(self) -> bool:
        return "_tf_data_function" in self._attributes

    @private_api(_REWRITE)
    def library(self) -> list[FunctionDef]:
        return list(self.graph.as_graph_def().library.function) if self.graph._functions else []

    def callee_names(self) -> list[str]:
        return [tf.compat.as_str(name) for name in self.graph._functions]

    @private_api(_REWRITE)
    def argument_shapes(self) -> list[Shape]:
        return [_shape(tensor) for tensor in self.graph.inputs]

    @private_api(_REWRITE)
    def replace(
        self, definition: FunctionDef, clones: Sequence[FunctionDef], origin: Callable[[str], str]
    ) -> None:
        """Gives the function another body, which may call `clones`. `origin` names a clone's original."""
        if _IS_ATOMIC:
            self._replace_atomic(definition, clones, origin)
        else:
            self._replace_legacy(definition, clones)

    @property
    def calls_adjusted(self) -> bool:
        """Whether it calls a function that has an adjusted config. Only the outermost one's config counts."""
        return any(hasattr(callee, "castwise_adjusted") for callee in self.graph._functions.values())

    def adjust_config(self, adjust: Callable[[bytes], bytes]) -> None:
        """Its calls get what `adjust` makes of the serialized config."""
        self.wrap_calls(_with_config(adjust), "castwise_adjusted")

    @private_api(_REWRITE)
    def wrap_calls(self, around: Around, label: str = "castwise_wrapped") -> None:
        """Its calls, eager or not, become `around(name, flat arguments, the plain call)`."""
        kind: Any = type(self._function)
        self._function.__class__ = _wrapping_calls(kind, around, label)

    def _callees(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        pending = list(self.graph._functions.values())
        while pending:
            function = pending.pop()
            if found.setdefault(tf.compat.as_str(function.name), function) is function:
                pending += [
                    c for c in getattr(function, "children", ()) if tf.compat.as_str(c.name) not in found
                ]
        return found

    def _replace_atomic(
        self, definition: FunctionDef, clones: Sequence[FunctionDef], origin: Callable[[str], str]
    ) -> None:
        runtime, callees = context.context(), self._callees()
        for clone in clones:
            name = clone.signature.name
            if not runtime.has_function(name):
                runtime.add_function_def(clone)
            original = callees[origin(name)]
            kind, signature = importlib.import_module(_HOME).AtomicFunction, original.function_type
            if hasattr(original, "children"):
                callees[name] = kind(
                    name, runtime, signature, original.children, cached_graph=original._cached_graph
                )
                self._function.children.append(callees[name])
            else:
                callees[name] = kind(name, runtime, signature, original._graph_artifacts)
                if name not in self.graph._functions:
                    self.graph._add_function(callees[name])
        # The runtime counts a function's owners, and a frozen copy is one more.
        owners = 0
        while runtime.has_function(self._function.name):
            runtime.remove_function(self._function.name)
            owners += 1
        for _ in range(owners):
            runtime.add_function_def(definition)
        self._function._cached_definition = None

    def _replace_legacy(self, definition: FunctionDef, clones: Sequence[FunctionDef]) -> None:
        from tensorflow.python.framework import function as legacy

        for clone in clones:
            if clone.signature.name not in self.graph._functions:
                function = legacy._from_definition(clone)
                # Without this, reading its definition registers it, and collecting it unregisters it.
                function._definition = clone
                self.graph._add_function(function)
        # From 2.9 on, `definition` is a property that caches.
        vars(self._function).update(definition=definition, _definition=definition)
        self._function._c_func = legacy._from_definition(definition)._c_func
        if getattr(self._function, "_registered_on_context", False):
            runtime = context.context()
            runtime.remove_function(self._function.name)
            for each in (*clones, definition):
                runtime.add_function_def(each)


@functools.lru_cache(maxsize=None)
def _wrapping_calls(kind: Any, around: Around, label: str) -> type:
    name = "call_flat" if hasattr(kind, "call_flat") else "__call__" if _IS_ATOMIC else "call"
    plain = getattr(kind, name)

    def call_flat(self: Any, *args: Any) -> Any:
        return around(tf.compat.as_str(self.name), args, lambda given: plain(self, *given))

    def call(self: Any, ctx: Any, args: Any, **kwargs: Any) -> Any:
        return around(tf.compat.as_str(self.name), args, lambda given: plain(self, ctx, given, **kwargs))

    return type(
        kind.__name__, (kind,), {"__slots__": (), name: call_flat if _IS_ATOMIC else call, label: True}
    )


@functools.lru_cache(maxsize=None)
def _with_config(adjust: Callable[[bytes], bytes]) -> Around:
    def around(name: str, args: Sequence[Any], call: Callable[[Sequence[Any]], Any]) -> Any:
        options = context.context().function_call_options
        before = options.config_proto_serialized
        options._config_proto_serialized = before and adjust(before)
        try:
            return call(args)
        finally:
            options._config_proto_serialized = before

    return around


def _shape(tensor: tf.Tensor) -> Shape:
    if tensor.dtype != tf.resource:
        return shape_of(tensor.shape.as_proto())
    held = held_by(tensor)
    return shape_of(held[0].shape) if held else None


@private_api(_REWRITE)
def on_definition(listener: Callable[[Traced], None]) -> None:
    """From now on, shows `listener` every function that TensorFlow defines from a trace."""
    home = importlib.import_module(_HOME)
    owner, name = (home, "from_func_graph") if _IS_ATOMIC else (home._EagerDefinedFunction, "__init__")
    define = getattr(owner, name)
    signature = inspect.signature(define)
    # Raises here if a parameter is gone, and not in each of the user's traces.
    signature.bind_partial(graph=None, attrs=None)

    @functools.wraps(define)
    def define_and_show(*args: Any, **kwargs: Any) -> Any:
        made, given = define(*args, **kwargs), signature.bind(*args, **kwargs).arguments
        listener(Traced(given.get("self", made), given["graph"], given["attrs"] or {}))
        return made

    setattr(owner, name, define_and_show)
