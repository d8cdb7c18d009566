"""The entry point for the whole process: `enable` and `disable`."""

from __future__ import annotations

import atexit
from typing import Any, Callable, NamedTuple

from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise import eager_context, keras_session, session, trace_time
from castwise.graph_rewrite import bridge, history, lists
from castwise.graph_rewrite.options import Options, from_keywords
from castwise.ops import notices


class _Enabled(NamedTuple):
    earlier_config: ConfigProto | None
    stop_watching: Callable[[], None]


_enabled: _Enabled | None = None


def enable(precision_mode: str | None = None, **options: Any) -> None:
    """Runs every tf.function, Keras step and session without a config in mixed precision.

    It also covers functions traced earlier, except those compiled with XLA, which it names. A
    float16 mode needs a `LossScaleOptimizer` too. The mode defaults to "auto".
    """
    global _enabled
    chosen = from_keywords(precision_mode, **options)
    bridge.register()
    if eager_context.config().graph_options.rewrite_options.disable_meta_optimizer:
        raise ValueError(
            "disable_meta_optimizer turns off Grappler, which enable needs: unset it, or use "
            "castwise.function or castwise.initialize"
        )
    if _enabled is None:
        _enabled = _Enabled(eager_context.base_config(), eager_context.watch_ops(_warn_if_eager))
        atexit.register(_warn_if_unused)
    else:
        _warn_of_compiled(lowered=True)
    _switch(session.configured(_enabled.earlier_config, [chosen]), chosen)
    _warn_of_compiled(lowered=False)


def disable() -> None:
    """Undoes `enable`. Functions that were compiled with XLA meanwhile stay lowered, and are named."""
    global _enabled
    if _enabled is None:
        return
    _enabled.stop_watching()
    atexit.unregister(_warn_if_unused)
    _switch(_enabled.earlier_config, None)
    _enabled = None
    _warn_of_compiled(lowered=True)


def _switch(config: ConfigProto | None, options: Options | None) -> None:
    eager_context.set_base_config(config)
    trace_time.rewrite_compiled_functions(options)
    if keras_session.in_use():
        keras_session.reconfigure([options] if options else [])


def _warn_of_compiled(lowered: bool) -> None:
    names = trace_time.compiled_functions(lowered)
    if names:
        outcome = "keep the precision that they have" if lowered else "stay in float32 when called directly"
        notices.warn(
            f"these jit_compile=True functions were traced earlier and {outcome}: {', '.join(names)}. "
            "Define them again, or compile the Keras model again."
        )


def _warn_if_eager(op_type: str, outputs: Any, is_eager: bool) -> None:
    if is_eager and op_type in lists.ALLOW and outputs[0].dtype.name == "float32":
        notices.warn_once(
            f"a {op_type} ran eagerly, so in float32: castwise rewrites graphs. Put the step in a "
            "tf.function, and turn off run_eagerly and run_functions_eagerly.",
            key="eager op",
        )


def _warn_if_unused() -> None:
    if not history.plans():
        notices.warn(
            "enable() was called, but no graph with matrix ops reached castwise. A Session that is given "
            "a config needs castwise.session_config(base=config)."
        )
