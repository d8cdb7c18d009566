"""Chooses which eager matrix ops are lowered, checks them, and has their gradients follow."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import threading
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

from castwise.base import notices
from castwise.base.amounts import percent
from castwise.base.tf import eager_calls
from castwise.base.tf.eager_calls import Call
from castwise.entry import eager_kernels, keep_dtype, precedence
from castwise.entry.eager_kernels import Kernel, Weight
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


@dataclasses.dataclass
class _Site:
    """The runs of one product: of the same weights, or else from the same line of code."""

    calls: int = 0
    due: int = 1
    is_kept: bool = False


class _Thread(threading.local):
    setting: _Setting | None = None
    # Within the gradient of a lowered op, the type that it was lowered to.
    backward: str = ""
    is_busy = False


_thread = _Thread()
_sites: dict[tuple, _Site] = {}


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
        with eager_calls.intercepted(_WATCHED, _intercept):
            yield
    finally:
        _thread.setting, _thread.backward = outer


def _intercept(call: Call) -> Any:
    setting = _thread.setting
    if setting is None or _thread.is_busy:
        return call.run()
    if call.op in _PRODUCTS:
        return setting.run(call)
    source = next(iter(call.flat_inputs()[call.op == "Split" :]), None)
    weight = Weight.of_handle(source) if call.op == "ReadVariableOp" else Weight.of(source)
    # Given a shape of NumPy's numbers, TensorFlow would take another path.
    result = (call.converted() if weight and call.op != "ReadVariableOp" else call).run()
    for tensor in tf.nest.flatten(result) if weight else ():
        tensor.castwise_weight = weight
    return result


class _Setting:
    def __init__(self, options: Options) -> None:
        self._options, self._rules, self._machine = options, Matcher(options.policy), Machine(options.target)

    def run(self, call: Call) -> Any:
        # A lowered op's own gradient runs within `_backward`, so any other is that of a float32 op.
        if not _thread.backward and (keep_dtype.is_open() or eager_calls.in_backward_pass()):
            return call.run()
        call = call.converted()
        if {x.dtype for x in eager_kernels.operands(call)} != {tf.float32}:
            return call.run()
        weight = next(filter(None, map(Weight.of, eager_kernels.operands(call)[::-1])), None)
        rule = self._rules.for_node(call.path) or self._rules.for_op(call.op)
        kernel = self._kernel(call, weight, rule)
        if kernel is None:
            return call.run()
        is_checked = self._options.verifies and not (rule or _thread.backward)
        site = _site_of(call, weight, kernel) if is_checked else None
        if site and site.is_kept:
            return call.run()
        with _busy():
            result = kernel.run(call)
            passes = self._passes(call, kernel, site, result)
        if not passes:
            return call.run()
        eager_calls.record(call, result, functools.partial(self._backward, call, kernel.dtype))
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

    def _passes(self, call: Call, kernel: Kernel, site: _Site | None, result: tf.Tensor) -> bool:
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
        if site.calls >= site.due and not fault:
            fault, is_conclusive = _fault(call.run(), result, kernel.dtype)
            is_patient = not is_conclusive and site.calls < verifier.PATIENCE
            site.due = site.calls + 1 if is_patient else verifier.next_check(site.calls)
        if fault:
            site.is_kept = True
            notices.info_once(f"{call.path} stays in float32 under autocast: on your data, {fault}")
        return not fault

    def _backward(self, call: Call, dtype: str, gradient: Any) -> list[Any]:
        gradient = tf.convert_to_tensor(gradient)
        scale = _scale(gradient, eager_kernels.operands(call)) if dtype == FLOAT16 else None
        with _within(self, dtype):
            found = eager_calls.gradients(call, gradient if scale is None else gradient * scale)
        return [part if part is None or scale is None else part / scale for part in found]


@contextlib.contextmanager
def _busy() -> Iterator[None]:
    _thread.is_busy = True
    try:
        with eager_calls.unrecorded():
            yield
    finally:
        _thread.is_busy = False


def _site_of(call: Call, weight: Weight | None, kernel: Kernel) -> _Site:
    key: tuple = (
        call.op,
        kernel.dtype,
        *(tuple(x.shape[-1:].as_list()) for x in eager_kernels.operands(call)),
    )
    if weight:
        return weight.sites.setdefault(key, _Site())
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("castwise.", "tensorflow.", "contextlib")
    ):
        frame = frame.f_back
    if len(_sites) > _MOST_SITES:
        _sites.clear()
    return _sites.setdefault((*key, frame.f_code, frame.f_lasti), _Site())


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
        return 2.0 ** tf.where(tf.math.is_finite(exponent), tf.clip_by_value(exponent, -120, 120), 0.0)
