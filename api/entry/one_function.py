"""The entry point for one function."""

from __future__ import annotations

from typing import Any, Callable, ContextManager

import tensorflow as tf

from castwise.base.tf import TF1, traced_functions
from castwise.entry import trace_time
from castwise.entry.requests import Caller
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import from_keywords

_TF_FUNCTION = type(tf.function(lambda: None))
_TF_FUNCTION_ARGUMENTS = ("input_signature", "autograph", "reduce_retracing", "experimental_relax_shapes")


@table.entry_point
def function(
    func: Callable[..., Any] | None = None,
    precision_mode: str | None = None,
    jit_compile: bool | None = None,
    *,
    input_signature: Any = None,
    autograph: bool | None = None,
    reduce_retracing: bool | None = None,
    experimental_relax_shapes: bool | None = None,
    precision_mode_v2: str | None = None,
    policy: table.PolicyOption = None,
    modify_mixlist: table.PathOption = None,
    customize_dtypes: table.PathOption = None,
    target: str | None = None,
    input_shapes: table.ShapesOption = None,
    xla: bool | None = None,
    skip_stages: table.StagesOption = None,
    verify: bool | None = None,
    check_finite: bool | None = None,
) -> Any:
    """Like `tf.function`, and the traced graph and its gradient run in mixed precision.

    Use it as a call or as a decorator, with or without arguments. Beside castwise's options it takes
    tf.function's `input_signature`, `autograph` and `reduce_retracing`. Given a tf.function, it keeps
    that one's signature and `jit_compile`. The mode defaults to that of the setting around it, or "auto".
    """
    given = dict(locals())
    settings = {key: given[key] for key in _TF_FUNCTION_ARGUMENTS if given[key] is not None}
    chosen = from_keywords(given)
    if func is None:
        return lambda func: function(**{**given, "func": func})
    if not callable(func):
        raise TypeError(f"expected a function, not {func!r}; a decorator takes precision_mode by keyword")
    # Nesting it would fail under tf.distribute, whose optimizers cannot synchronise from a nested function.
    if type(func) is _TF_FUNCTION:
        traced: Any = func
        settings.setdefault("input_signature", traced.input_signature)
        jit_compile = traced_functions.jit_compile_of(traced) if jit_compile is None else jit_compile
        func = traced.python_function
    if jit_compile:
        if TF1:
            raise ValueError(
                "jit_compile needs TensorFlow 2: in 1.15, tf.function cannot be compiled with XLA"
            )
        settings["jit_compile"] = True
    name = getattr(func, "__name__", type(func).__name__)

    def requested(*args: Any) -> ContextManager[None]:
        return trace_time.requested(Caller.FUNCTION, chosen, func, name)

    return tf.function(traced_functions.calling_within(requested, func), **settings)
