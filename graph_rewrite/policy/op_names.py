"""Finds the TensorFlow op types that a user means, by TensorFlow's name or by Ascend's."""

from __future__ import annotations

import functools
import unicodedata

import tensorflow as tf

from castwise.base import notices
from castwise.base.spelling import suggestion
from castwise.base.tf import internals
from castwise.graph_rewrite.graph import opinfo

_RENAMED = {
    "MatMulV2": "MatMul",
    "SoftmaxV2": "Softmax",
    "LogSoftmaxV2": "LogSoftmax",
    "ReluGradV2": "ReluGrad",
    "Muls": "Mul",
    "ReduceSum": "Sum",
    "ReduceMean": "Mean",
    "ReduceMax": "Max",
    "ReduceMin": "Min",
    "ReduceProd": "Prod",
}
# TensorFlow's Python functions emit the later versions, which Ascend's lists need not name.
_LATER_VERSIONS = {
    "Add": ("AddV2",),
    "BatchMatMul": ("BatchMatMulV2", "BatchMatMulV3"),
    "Gather": ("GatherV2",),
}
# Prefixes of ops that Ascend's compiler makes by fusing several, or adds by itself.
_NO_SINGLE_OP = ("confusionsoftmaxgrad", "layernorm", "fusedmuladd", "transdata")


@functools.lru_cache(maxsize=None)
def _tensorflow_ops() -> frozenset[str]:
    # The lists name ops of every supported version, so one file serves them all.
    return frozenset({*dir(tf.raw_ops), *opinfo.ALLOW, *opinfo.FOLLOW, *opinfo.DENY})


@functools.lru_cache(maxsize=None)
def _by_lower_case() -> dict[str, str]:
    return {name.lower(): _RENAMED.get(name, name) for name in (*sorted(_tensorflow_ops()), *_RENAMED)}


def translate(name: str, where: str) -> str | None:
    """The op type for a name in any letter case. If there is none, it warns and returns None."""
    known, lower = _by_lower_case(), unicodedata.normalize("NFKC", name).lower()
    # Ascend appends a D to the form of an op whose shape or axis argument is a constant.
    for candidate in (lower, lower[:-1] if lower.endswith("d") else lower):
        if candidate in known:
            return known[candidate]
    if name.isidentifier() and internals.op_def(name):
        return name
    if lower.startswith(_NO_SINGLE_OP):
        notices.warn_once(
            f"{where}: ignoring {name!r}, which is no single op in TensorFlow; name the nodes in a policy, "
            "or build them in keep_dtype_scope"
        )
    else:
        hint = suggestion(name, (*_tensorflow_ops(), *_RENAMED))
        notices.warn_once(f"{where}: ignoring the unknown op {name!r}{hint}")
    return None


def later_versions(op: str) -> tuple[str, ...]:
    return _LATER_VERSIONS.get(op, ())


def warn_if_unknown(op: str, where: str) -> None:
    """For a policy, which takes TensorFlow's exact names."""
    if op not in _tensorflow_ops() and not (op.isidentifier() and internals.op_def(op)):
        hint = suggestion(_RENAMED.get(op, op), _tensorflow_ops())
        notices.warn_once(f"{where}: TensorFlow has no op type {op!r}, so its rule matches nothing{hint}")
