"""The entry point for eager code: `autocast`."""

from __future__ import annotations

import contextlib
from typing import ContextManager, Iterator

import tensorflow as tf

from castwise.base import notices
from castwise.base.tf import traced_functions
from castwise.entry import eager_products, precedence, trace_time
from castwise.entry.requests import Caller
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import Options, from_keywords


@table.entry_point
def autocast(
    precision_mode: str | None = None,
    *,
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
) -> ContextManager[None]:
    """A scope in which this thread's eager matrix ops, and their gradients, have 16-bit operands.

    All tensors stay float32. A tf.function that is called inside gets the same setting. The mode
    defaults to that of the setting around it, or "auto".
    """
    return _scope(from_keywords(locals()))


@contextlib.contextmanager
def _scope(own: Options) -> Iterator[None]:
    if tf.executing_eagerly():
        trace_time.listen()
        with precedence.autocasting(own) as stated, eager_products.lowering(stated):
            yield
    elif traced_functions.function_being_traced() is None:
        notices.warn_once("autocast has no effect on a session's graph: use castwise.session_config")
        yield
    else:
        with tf.name_scope("autocast") as scope, trace_time.requested(
            Caller.FUNCTION, own, autocast, "autocast", scope.rstrip("/")
        ):
            yield
