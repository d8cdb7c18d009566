"""Chooses which eager matrix ops are lowered, checks them, and has their gradients follow."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

from castwise.base.amounts import percent
from castwise.base.tf import eager_calls
from castwise.base.tf.eager_calls import Call
from castwise.entry import eager_kernels, eager_shadows, keep_dtype, precedence
from castwise.entry.eager_kernels import Kernel, Weight
from castwise.entry.eager_shadows import Site
from castwise.graph_rewrite import policy
from castwise.graph_rewrite.devices.device import Machine
from castwise.graph_rewrite.graph import opinfo, precision
from castwise.graph_rewrite.graph.precision import FLOAT16, FLOAT32
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.policy.matching import Matcher
from castwise.verification import accuracy, distances, verifier

_PRODUCTS = opinfo.ALLOW - opinfo.RECURRENT - opinfo.RECURRENT_GRADIENTS
# What they make of weights is still those weights.
_REARRANGING = opinfo.VIEWS | {"Transpose", "Pack", "StridedSlice", "Split", "Unpack"}
_WATCHED = _PRODUCTS | _REARRANGING | {"ReadVariableOp"}
_SAMPLED_ROWS, _MOST_SITES = 256, 4096
# Half of float16's range, which leaves room for rounding.
_LARGEST = 2.0**15


class _Thread(threading.local):
    setting: _Setting | None = None
    # Within the gradient of a lowered op, the type that it was lowered to.
    backward: str = ""
    is_busy = False


_thread = _Thread()
_sites: dict[tuple, Site] = {}


def is_open() -> bool:
    """Whether this thread is in an `autocast`, or in the gradient of an op that one has lowered."""
    return _thread.setting is not None


@contextlib.contextmanager
def lowering(stated: Options) -> Iterator[None]:
    with _within(_Setting(precedence.under(precedence.process, stated)), ""):
        yield


@contextlib.contextmanager
def _within(setting: _Setting, backward: str) -> Iterator[None]:
    outer = _thread.setting, _thread.backward
    _thread.setting, _thread.backward = setting, backward
    try:
        with eager_calls.intercepted(_wants, _intercept):
            yield
    finally:
        _thread.setting, _thread.backward = outer


def _wants(op: str) -> bool:
    return (
        _thread.setting is not None
        and not _thread.is_busy
        and (op in _WATCHED or _thread.setting.has_checked)
    )


def _intercept(call: Call) -> Any:
    assert _thread.setting
    with _busy():
        if call.op in _PRODUCTS:
            return _thread.setting.run(call)
        source = next(iter(call.flat_inputs()[call.op == "Split" :]), None)
        weight = Weight.of(source) if call.op in _REARRANGING else None
        if weight or eager_shadows.has_any(call):
            # Given NumPy's numbers, TensorFlow would take another path.
            call = _converted(call)
        result = _as_written(call)
    weight = Weight.of_handle(source) if call.op == "ReadVariableOp" else weight
    for tensor in tf.nest.flatten(result) if weight else ():
        tensor.castwise_weight = weight
    return result


def _converted(call: Call) -> Call:
    converted = call.converted()
    for given, tensor in zip(call.flat_inputs(), converted.flat_inputs()):
        if given is not tensor:
            tensor.castwise_weight = Weight.of(given)
    return converted


def _as_written(call: Call) -> Any:
    is_followed = eager_shadows.has_any(call) and not eager_calls.in_backward_pass()
    return eager_shadows.run(call) if is_followed else call.run()


class _Setting:
    def __init__(self, options: Options) -> None:
        self._options, self._rules, self._machine = options, Matcher(options.policy), Machine(options.target)
        # Whether any tensor may have a shadow.
        self.has_checked = False

    def run(self, call: Call) -> Any:
        # A lowered op's own gradient runs within `_backward`, so any other is that of a float32 op.
        if not _thread.backward and (keep_dtype.is_open() or eager_calls.in_backward_pass()):
            return _as_written(call)
        call = _converted(call)
        if {x.dtype for x in eager_kernels.operands(call)} != {tf.float32}:
            return _as_written(call)
        weight = next(filter(None, map(Weight.of, eager_kernels.operands(call)[::-1])), None)
        rule = self._rules.for_node(call.path) or self._rules.for_op(call.op)
        kernel = self._kernel(call, weight, rule)
        is_checked = kernel and self._options.verifies and not (rule or _thread.backward)
        site = _site_of(call, weight, kernel) if kernel and is_checked else None
        if kernel is None or (site and site.is_kept):
            return _as_written(call)
        with eager_calls.unrecorded():
            result = kernel.run(call)
            passes = self._passes(call, kernel, site, result)
        if not passes:
            return _as_written(call)
        eager_calls.record(call, result, functools.partial(self._backward, call, kernel.dtype, site))
        return result

    def _kernel(self, call: Call, weight: Weight | None, rule: policy.Rule | None) -> Kernel | None:
        options, device = self._options, self._machine.device(call.device)
        dtype = _thread.backward or options.dtype_on(device)
        if rule and not _thread.backward:
            dtype = {FLOAT32: None, **{name: name for name in precision.LARGEST}}.get(rule.compute, dtype)
        is_automatic = options.mode.automatic and not rule
        if dtype is None or (is_automatic and not (weight or _thread.backward)):
            return None
        is_exact = options.mode.float32_results or bool(rule and rule.results == FLOAT32)
        # A stock kernel rounds its result, and any product may be a head. Only a GPU has no other kernel.
        is_exact |= is_automatic and device.kind == "CPU" and not _thread.backward
        return eager_kernels.choose(
            call, dtype, device, is_automatic, is_exact, "matmuls" in options.skip_stages
        )

    def _passes(self, call: Call, kernel: Kernel, site: Site | None, result: tf.Tensor) -> bool:
        options, fault = self._options, ""
        is_tested = options.check_finite or (options.verifies and kernel.dtype == FLOAT16)
        if is_tested and not _thread.backward and not _is_finite(result) and _is_finite(call.run()):
            fault = f"it gives inf or NaN in {kernel.dtype}, though its inputs are finite"
            if site is None:
                raise tf.errors.InvalidArgumentError(
                    None, None, f"castwise: {call.path} ({call.op}): {fault}"
                )
        if site is None:
            return True
        site.calls += 1
        if (site.calls >= site.due or eager_shadows.has_any(call)) and not fault:
            exact = call.run()
            fault, is_conclusive = _fault(exact, result, kernel.dtype)
            # A line of code may be a loop's body, or serve other data in each call.
            has_weight = any(map(Weight.of, eager_kernels.operands(call)))
            is_patient = not (is_conclusive and has_weight) and site.calls < verifier.PATIENCE
            if site.calls >= site.due:
                site.due = site.calls + 1 if is_patient else verifier.next_check(site.calls)
            if not fault:
                self.has_checked = True
                exact = eager_shadows.exact_result(call) if eager_shadows.has_any(call) else exact
                eager_shadows.begin(result, exact, site)
        if fault:
            site.keep(fault)
        return not fault

    def _backward(self, call: Call, dtype: str, site: Site | None, gradient: Any) -> list[Any]:
        gradient = tf.convert_to_tensor(gradient)
        if site and site.is_kept:
            return eager_calls.gradients(call, gradient)
        scale = _scale(gradient, eager_kernels.operands(call)) if dtype == FLOAT16 else None
        with _within(self, dtype):
            found = eager_calls.gradients(call, gradient if scale is None else gradient * scale)
        return [part if part is None or scale is None else part / scale for part in found]


@contextlib.contextmanager
def _busy() -> Iterator[None]:
    _thread.is_busy = True
    try:
        yield
    finally:
        _thread.is_busy = False


def _site_of(call: Call, weight: Weight | None, kernel: Kernel) -> Site:
    key: tuple = (
        call.op,
        kernel.dtype,
        *(tuple(x.shape[-1:].as_list()) for x in eager_kernels.operands(call)),
    )
    if weight:
        return weight.sites.setdefault(key, Site(call.path))
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("castwise.", "tensorflow.", "contextlib")
    ):
        frame = frame.f_back
    if len(_sites) > _MOST_SITES:
        _sites.clear()
    return _sites.setdefault(
        (*key, *((f.f_code, f.f_lasti) for f in (frame, frame.f_back or frame))), Site(call.path)
    )


def _is_finite(tensor: tf.Tensor) -> bool:
    return bool(tf.reduce_all(tf.math.is_finite(tensor)))


def _fault(exact: tf.Tensor, lowered: tf.Tensor, dtype: str) -> tuple[str, bool]:
    """What is wrong with a sample of the lowered result's rows, and whether they differ enough to tell."""
    width = exact.shape.as_list()[-1] if exact.shape.ndims > 1 else 1
    if not exact.shape.num_elements():
        return "", False
    stride = math.ceil(exact.shape.num_elements() / width / _SAMPLED_ROWS)
    wanted, got = (tf.reshape(x, [-1, width])[::stride].numpy() for x in (exact, lowered))
    spread = distances.spread_error(wanted, got)
    error = distances.norm_error(wanted, got) if spread is None else spread
    if not error <= accuracy.OP_TOLERANCE:
        return f"it loses too much in {dtype} (its error is {percent(error)} of its result's spread)", True
    if np.array_equal(wanted, np.round(wanted)) and not np.array_equal(wanted, got):
        return f"it gives whole numbers that {dtype} does not hold", True
    return "", spread is not None


def _scale(gradient: tf.Tensor, operands: list[tf.Tensor]) -> tf.Tensor:
    """The largest power of two under which no gradient can leave float16, by Cauchy and Schwarz."""

    def log_norm(x: tf.Tensor) -> tf.Tensor:
        largest = tf.maximum(tf.reduce_max(tf.abs(x)), 2.0**-120)
        return tf.math.log(largest) + tf.math.log(tf.maximum(tf.norm(tf.reshape(x / largest, [-1])), 1))

    with eager_calls.unrecorded():
        partner = tf.reduce_max([0.0, *map(log_norm, operands)])
        exponent = tf.floor((math.log(_LARGEST) - log_norm(gradient) - partner) / math.log(2))
        return 2.0 ** tf.compat.v2.where(
            tf.math.is_finite(exponent), tf.clip_by_value(exponent, -120, 120), 0.0
        )
