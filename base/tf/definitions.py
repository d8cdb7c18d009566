"""The functions that TensorFlow defines from traces, behind one interface for every release.

Each function that tf.function defines passes through one constructor, the forward and backward
functions of a gradient included. Rewriting there comes after automatic differentiation, so
gradients, custom ones too, are derived from the float32 program and then planned like any other op.
"""

from __future__ import annotations

import collections
import copy
import functools
import gc
import importlib
import inspect
import weakref
from typing import Any, Callable, ClassVar, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context, execute

from castwise.base.tf import VERSION, Shape, patches, private_api, tracing
from castwise.base.tf.internals import argument_shape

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

Around = Callable[[Any, Sequence[Any], Callable[[Sequence[Any]], Any]], Any]


class Traced:
    """A function that TensorFlow has defined. Its body may be replaced only until its first call."""

    def __init__(self, function: Any, graph: tf.Graph, attributes: Mapping[str, Any]) -> None:
        self.graph = graph
        self._function = function
        self._attributes = attributes

    @classmethod
    def of(cls, function: Any) -> Traced | None:
        """None if TensorFlow has emptied its graph, as it does when the concrete function is gone."""
        graph = graph_of(function)
        return cls(function, graph, function.definition.attr) if hasattr(graph, "inputs") else None

    @property
    def name(self) -> str:
        return name_of(self._function)

    @property
    def definition(self) -> FunctionDef:
        return self._function.definition

    @property
    def must_compile(self) -> bool:
        return tracing.asks_for_xla(self._attributes)

    @property
    def is_from_python(self) -> bool:
        """Whether it has just been traced, and is neither loaded nor derived for a gradient."""
        return self.name.startswith("__inference_") and self.graph.structured_input_signature is not None

    @property
    def is_for_dataset(self) -> bool:
        # Early releases have no such attribute.
        return "_tf_data_function" in self._attributes or self.graph.name.startswith("Dataset_")

    def callee_names(self) -> list[str]:
        return [tf.compat.as_str(name) for name in self.graph._functions]

    @private_api(_REWRITE)
    def argument_shapes(self) -> list[Shape]:
        return [argument_shape(tensor) for tensor in self.graph.inputs]

    @private_api(_REWRITE)
    def replace(
        self, definition: FunctionDef, clones: Sequence[FunctionDef], origin: Callable[[str], str]
    ) -> None:
        """Gives the function another body, which may call `clones`. `origin` names a clone's original."""
        if _IS_ATOMIC:
            self._replace_atomic(definition, clones, origin)
        else:
            self._replace_legacy(definition, clones)

    @private_api(_REWRITE)
    def wrap_calls(self, around: Around, innermost: bool = False) -> None:
        """Routes its calls, eager or not, through `around(function, flat arguments, plain call)`."""
        kind: Any = type(self._function)
        plain, others = getattr(kind, "castwise_wraps", (kind, ()))
        arounds = (*others, around) if innermost else (around, *others)
        self._function.__class__ = _wrapping_calls(plain, arounds)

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
            # A function that no trace has made gets an empty graph, from which an export takes no shapes.
            original = callees.get(origin(name), self._function)
            no_graph = tf.Graph() if original is self._function else None
            kind, signature = importlib.import_module(_HOME).AtomicFunction, original.function_type
            if hasattr(original, "children"):
                graph, children = no_graph or original._cached_graph, [] if no_graph else original.children
                callees[name] = kind(name, runtime, signature, children, cached_graph=graph)
                self._function.children.append(callees[name])
            else:
                artifacts = copy.copy(original._graph_artifacts)
                vars(artifacts).update({"graph": no_graph} if no_graph else {})
                callees[name] = kind(name, runtime, signature, artifacts)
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
            for function_def in (*clones, definition):
                runtime.add_function_def(function_def)


class Installed:
    """A function, the last of `functions`, that the eager runtime holds for as long as this object lives."""

    _owners: ClassVar[collections.Counter[str]] = collections.Counter()

    @private_api(_REWRITE)
    def __init__(self, functions: Sequence[FunctionDef]) -> None:
        self._name, self._results = functions[-1].signature.name, len(functions[-1].signature.output_arg)
        runtime, names = context.context(), [function.signature.name for function in functions]
        for name, function in zip(names, functions):
            if not self._owners[name]:
                runtime.add_function_def(function)
            self._owners[name] += 1
        weakref.finalize(self, self._remove, runtime, names).atexit = False

    def __call__(self, arguments: Sequence[Any]) -> Any:
        runtime = context.context()
        options = runtime.function_call_options
        config = options.config_proto_serialized or b""
        attributes = ("executor_type", options.executor_type or "", "config_proto", config)
        return execute.execute(self._name, self._results, list(arguments), attributes, runtime) or None

    @classmethod
    def _remove(cls, runtime: Any, names: Sequence[str]) -> None:
        for name in names:
            cls._owners[name] -= 1
            if not cls._owners[name]:
                del cls._owners[name]
                runtime.remove_function(name)


@functools.lru_cache(maxsize=None)
def _wrapping_calls(kind: Any, arounds: tuple[Around, ...]) -> type:
    name = "call_flat" if hasattr(kind, "call_flat") else "__call__" if _IS_ATOMIC else "call"
    plain = getattr(kind, name)

    def wrapped(function: Any, args: Sequence[Any], call: Callable[[Sequence[Any]], Any]) -> Any:
        for around in reversed(arounds):
            call = functools.partial(_through, around, function, call)
        return call(args)

    def call_flat(self: Any, *args: Any) -> Any:
        return wrapped(self, args, lambda given: plain(self, *given))

    def call(self: Any, ctx: Any, args: Any, **kwargs: Any) -> Any:
        return wrapped(self, args, lambda given: plain(self, ctx, given, **kwargs))

    members = {"__slots__": (), name: call_flat if _IS_ATOMIC else call, "castwise_wraps": (kind, arounds)}
    return type(kind.__name__, (kind,), members)


def _through(around: Around, function: Any, call: Callable[[Sequence[Any]], Any], args: Sequence[Any]) -> Any:
    return around(function, args, call)


def name_of(function: Any) -> str:
    return str(tf.compat.as_str(function.name))


def graph_of(function: Any) -> Any:
    return getattr(function, "_cached_graph" if hasattr(function, "_cached_graph") else "graph", None)


@private_api(_REWRITE)
def library_of(graph: Any) -> list[FunctionDef]:
    return list(tracing.graph_def_of(graph).library.function) if graph._functions else []


@private_api(_REWRITE)
def defined_so_far() -> list[Traced]:
    """Finds the live functions through the garbage collector, since TensorFlow keeps no list of them."""
    kind = getattr(
        importlib.import_module(_HOME), "AtomicFunction" if _IS_ATOMIC else "_EagerDefinedFunction"
    )
    alive = [value for value in gc.get_objects() if issubclass(type(value), kind)]
    return [traced for traced in map(Traced.of, alive) if traced]


def on_definition(listener: Callable[[Traced], None]) -> None:
    """From now on, calls `listener` with every function that TensorFlow defines from a trace."""
    patches.install(patches.FUNCTION_DEFINITION, _notifying, listener)


def _notifying(define: Callable[..., Any], listener: Callable[[Traced], None]) -> Callable[..., Any]:
    signature = inspect.signature(define)
    # Raises here if a parameter is gone, and not in each of the user's traces.
    signature.bind_partial(graph=None, attrs=None)

    def define_and_notify(*args: Any, **kwargs: Any) -> Any:
        function, given = define(*args, **kwargs), signature.bind(*args, **kwargs).arguments
        listener(Traced(given.get("self", function), given["graph"], given["attrs"] or {}))
        return function

    return define_and_notify
