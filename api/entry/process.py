"""The entry point for the whole process: `enable` and `disable`."""

from __future__ import annotations

import atexit
import functools
import traceback
import weakref
from typing import Any, Callable

from castwise.base import notices
from castwise.base.keras import backends
from castwise.base.tf import eager_calls, eager_context
from castwise.entry import eager_products, keras_session, precedence, session, trace_time
from castwise.graph_rewrite import bridge, history
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import Options, from_keywords

_EAGER_NOTICE = "eager op"
# Set while castwise is enabled.
_stop_watching: Callable[[], None] | None = None
# The models that have been called eagerly, by their ids.
_called: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@table.entry_point
def enable(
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
) -> None:
    """Runs every tf.function, Keras step and session without a config in mixed precision.

    It also covers functions traced earlier, compiled or not. The mode defaults to "auto".
    """
    turn_on(from_keywords(locals()))


def turn_on(chosen: Options) -> None:
    global _stop_watching
    chosen = precedence.flagged(chosen)
    trace_time.listen()
    if keras_session.in_use():
        _require_grappler(chosen)
    if _stop_watching is None:
        _stop_watching = eager_context.watch_ops(_warn_if_eager)
        atexit.register(_warn_if_unused)
    _switch(chosen)


def _require_grappler(chosen: Options) -> None:
    """A session has no other way to be rewritten. Without a compiler, `configured` raises."""
    config = session.configured(eager_context.config(), [chosen])
    if config.graph_options.rewrite_options.disable_meta_optimizer and not session.means_float32(
        chosen, config
    ):
        raise ValueError(
            "disable_meta_optimizer turns off Grappler, which enable needs for sessions: unset it"
        )


def disable() -> None:
    """Undoes `enable`, also for the functions that were traced meanwhile."""
    global _stop_watching
    if _stop_watching is None:
        return
    _stop_watching()
    atexit.unregister(_warn_if_unused)
    _stop_watching = None
    _switch(None)


def _switch(options: Options | None) -> None:
    precedence.process = options
    backends.require_for_every_model("enable" if options else None)
    adjust = None
    if options:
        is_off = eager_context.config().graph_options.rewrite_options.disable_meta_optimizer
        precedence.by_grappler = bridge.register_or_warn() and not is_off
        if precedence.by_grappler:
            adjust = functools.partial(session.configured, entries=[options])
    eager_context.adjust_config(adjust)
    if keras_session.in_use():
        keras_session.reconfigure()


def _warn_if_eager(op_type: str, inputs: Any, outputs: Any, is_eager: bool) -> None:
    is_float32 = is_eager and op_type in opinfo.ALLOW and outputs[0].dtype.name == "float32"
    if not is_float32 or notices.has_said(_EAGER_NOTICE):
        return
    if not (eager_products.is_open() or eager_calls.in_backward_pass() or _is_first_call_of_model()):
        notices.warn_once(
            f"a {op_type} ran eagerly, so in float32: enable() rewrites graphs. Put the step in "
            "`with castwise.autocast():`, or for more speed in a tf.function, with run_eagerly off.",
            key=_EAGER_NOTICE,
        )


def _is_first_call_of_model() -> bool:
    """Programs call a model once to create its weights. They need no tape for that."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__call__")
    calls = [frame for frame in frames if hasattr(type(frame.f_locals.get("self")), "trainable_variables")]
    if not calls or eager_calls.is_recorded():
        return False
    # The mark lasts as long as the outermost call.
    state, model = calls[-1].f_locals, calls[-1].f_locals["self"]
    if id(model) not in _called:
        _called[id(model)] = state["castwise_first_call"] = model
    return "castwise_first_call" in state


def _warn_if_unused() -> None:
    if not history.plans():
        notices.warn(
            "enable() was called, but no graph with matrix ops reached castwise. A Session that is given "
            "a config needs castwise.session_config(base=config)."
        )
