"""TensorFlow's private machinery for traced functions, behind one interface for every version.

Each function that tf.function defines passes through one constructor, the forward and backward
functions of a gradient included. Rewriting there comes after automatic differentiation, so
gradients, custom ones too, are derived from the float32 program and then planned like any other op.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, ContextManager, Hashable, Iterator, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context
from tensorflow.python.framework import func_graph
from tensorflow.python.util import tf_decorator

from castwise.base.tf import Shape, tracing
from castwise.base.tf.internals import held_by, shape_of

try:
    from tensorflow.python.eager.polymorphic_function import atomic_function
except ImportError:
    atomic_function = None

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

    def library(self) -> list[FunctionDef]:
        return list(self.graph.as_graph_def().library.function) if self.graph._functions else []

    def callee_names(self) -> list[str]:
        return [tf.compat.as_str(name) for name in self.graph._functions]

    def argument_shapes(self) -> list[Shape]:
        return [_shape(tensor) for tensor in self.graph.inputs]

    def replace(
        self, definition: FunctionDef, clones: Sequence[FunctionDef], origin: Callable[[str], str]
    ) -> None:
        """Gives the function another body, which may call `clones`. `origin` names a clone's original."""
        if atomic_function:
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
            callees[name] = atomic_function.AtomicFunction(
                name, runtime, original.function_type, original.children, cached_graph=original._cached_graph
            )
            self._function.children.append(callees[name])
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
        self._function.definition = definition
        self._function._c_func = legacy._from_definition(definition)._c_func
        if getattr(self._function, "_registered_on_context", False):
            runtime = context.context()
            runtime.remove_function(self._function.name)
            for each in (*clones, definition):
                runtime.add_function_def(each)


@functools.lru_cache(maxsize=None)
def _wrapping_calls(kind: Any, around: Around, label: str) -> type:
    def call_flat(self: Any, *args: Any) -> Any:
        return around(tf.compat.as_str(self.name), args, lambda given: kind.call_flat(self, *given))

    def call(self: Any, ctx: Any, args: Any, **kwargs: Any) -> Any:
        return around(tf.compat.as_str(self.name), args, lambda given: kind.call(self, ctx, given, **kwargs))

    method = call_flat if atomic_function else call
    return type(kind.__name__, (kind,), {"__slots__": (), method.__name__: method, label: True})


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


def on_definition(listener: Callable[[Traced], None]) -> None:
    """From now on, shows `listener` every function that TensorFlow defines from a trace."""
    if atomic_function:
        define = atomic_function.from_func_graph

        @functools.wraps(define)
        def from_func_graph(*args: Any, **kwargs: Any) -> Any:
            function, given = (
                define(*args, **kwargs),
                inspect.signature(define).bind(*args, **kwargs).arguments,
            )
            listener(Traced(function, given["graph"], given["attrs"] or {}))
            return function

        atomic_function.from_func_graph = from_func_graph
        return

    from tensorflow.python.eager import function as eager_function

    if not hasattr(eager_function, "_EagerDefinedFunction"):
        raise RuntimeError(
            f"castwise cannot rewrite traced functions on TensorFlow {tf.__version__}; use 2.15+"
        )
    construct = eager_function._EagerDefinedFunction.__init__

    def __init__(self: Any, name: Any, graph: tf.Graph, inputs: Any, outputs: Any, attrs: Any) -> None:
        construct(self, name, graph, inputs, outputs, attrs)
        listener(Traced(self, graph, attrs))

    eager_function._EagerDefinedFunction.__init__ = __init__


def trace_by(key: Callable[[], Hashable]) -> None:
    """From now on, a tf.function has a trace of its own for each value of `key` but None."""
    if atomic_function:
        from tensorflow.python.eager.polymorphic_function import function_context

        make = function_context.make_function_context

        def make_function_context(*args: Any, **kwargs: Any) -> Any:
            made, extra = make(*args, **kwargs), key()
            return made if extra is None else made._replace(context=(made.context, extra))

        function_context.make_function_context = make_function_context
        return

    from tensorflow.python.eager import function as eager_function

    cache_key = eager_function.Function._cache_key

    def _cache_key(*args: Any, **kwargs: Any) -> Any:
        made, extra = cache_key(*args, **kwargs), key()
        return made if extra is None else made._replace(colocation_stack=(made.colocation_stack, extra))

    eager_function.Function._cache_key = _cache_key


def calling_within(
    context_for: Callable[..., ContextManager[Any]], function: Callable[..., Any], converts: bool = False
) -> Callable[..., Any]:
    """`function` with its signature, run in the context that its positional arguments give.

    AutoGraph treats it as it would `function`. `converts` says what it does where nothing has decided.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context_for(*args):
            converted = autograph.tf_convert(function, ag_ctx.control_status_ctx(), converts)
            return converted(*args, **kwargs)

    decorated = tf_decorator.make_decorator(function, wrapper)
    # Tells AutoGraph to leave the wrapper itself alone; the attribute has had two names.
    decorated.autograph_info__ = decorated.__ag_compiled = None
    return decorated


def called_by(op: tf.Operation) -> list[FunctionDef]:
    """The functions that the op calls, at any depth."""
    known, found, nodes = op.graph._functions, {}, [op.node_def]
    for node in nodes:
        values = node.attr.values()
        for name in (node.op, *(each.name for value in values for each in (value.func, *value.list.func))):
            if name in known and name not in found:
                found[name] = known[name].definition
                nodes.extend(found[name].node_def)
    return list(found.values())


def function_being_traced() -> tf.Graph | None:
    """The graph of the innermost tf.function in the making, looking through branches and loop bodies."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while type(graph).__name__.endswith(("BranchFuncGraph", "BodyFuncGraph", "CondFuncGraph")):
        graph = graph.outer_graph
    return graph if graph.building_function else None


def captures_of(graph: tf.Graph) -> dict[int, Any]:
    """For the id of each tensor that stands for one outside the graph, that one."""
    return {id(inner): outer for outer, inner in getattr(graph, "captures", ())}


def jit_compile_of(function: Any) -> bool | None:
    return getattr(function, "_jit_compile", None)


def unnamed_trace() -> ContextManager[tf.Graph]:
    """Builds ops in a function's graph that is never defined, and that captures what it reads."""
    return func_graph.FuncGraph("castwise_trial").as_default()


def autograph_status() -> ContextManager[Any]:
    """Brings back whether AutoGraph is converting code now."""
    return ag_ctx.control_status_ctx()


def live_functions() -> Iterator[FunctionDef]:
    """The functions that the eager runtime holds."""
    runtime = context.context()
    if not getattr(runtime, "_initialized", False) or not hasattr(runtime, "list_function_names"):
        return
    for name in runtime.list_function_names():
        # The garbage collector may drop a function at any moment.
        with contextlib.suppress(tf.errors.NotFoundError):
            yield runtime.get_function_def(name)
