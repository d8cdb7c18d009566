"""Checks that cuDNN can compute a match: `softmax(scale * q k' + bias) v`, with or without a causal mask."""

from __future__ import annotations

import math
from typing import Any, Container, Sequence

import numpy as np

from castwise.graph_rewrite.analysis.numerics.ranges import Ranges
from castwise.graph_rewrite.analysis.shapes.folding import value_of
from castwise.graph_rewrite.graph.view import Node

from . import spec
from .chains import ChainOp
from .matching import AttentionMatch, LeftAlone, is_factor
from .spec import KEY, QUERY, SELECTIONS, Cudnn

_WIDEST = 128
# A key whose score is lowered by this much gets no weight. It is the smallest mask in common use.
_MASKED = -1e4
# Up to here, float32 keeps enough of a score beside the mask.
_HARMLESS = -1e5
_ARITHMETIC = {"mul": np.multiply, "div": np.divide, "add": np.add, "sub": np.subtract}


def form(match: AttentionMatch, ranges: Ranges, fed: Container[Node]) -> Cudnn:
    sizes = _sizes(match)
    ops = match.phases[spec.SCORES]
    # The operand of each op, or None if it is known only at run time.
    values = {
        op: value_of(op.operand, fed) if op.operand else op.constant
        for phase in match.phases.values()
        for op in phase
    }
    scale, masks = _factors(ops, values, match)
    _check_other_phases(match, values, scale, masks)
    varying = [op for op in ops if op.operand and not _is_number(op, values[op])]
    if not varying:
        return Cudnn(sizes, scale, "none")
    weighs_masked, swallows = bool(masks), any(_may_swallow(op, values[op], ranges) for op in varying)
    if all(values[op] is not None for op in varying):
        bias, is_live = _constant_mask(match, values, sizes[-3:-1])
        has_weight = is_live & (bias > _MASKED)
        weighs_masked &= not (has_weight | (bias <= _MASKED)).all() or not (bias > _MASKED / 10).any(-1).all()
        swallows &= not has_weight.any(-1).all()
        triangle = np.tri(sizes[-3], sizes[-2]) > 0
        is_causal = (
            (has_weight == triangle).all() and (abs(bias) < 1e-6)[..., triangle].all() and not weighs_masked
        )
        if is_causal and sizes[-3] == sizes[-2]:
            return Cudnn(sizes, scale, "causal")
    trains = "dy" in match.operands
    # XLA would take the bias of a lone example for one that needs a gradient.
    is_lone = set(sizes[:-4] or sizes[:-3]) <= {1}
    if trains and (sizes[-3] % 2 or sizes[-2] % 2 or is_lone):
        raise LeftAlone("with a mask, cuDNN's gradient needs even lengths and more than one example")
    if trains and swallows and 2 * sizes[-1] > _WIDEST:
        raise LeftAlone(
            f"with a large added mask, cuDNN's gradient needs heads of up to {_WIDEST // 2} numbers"
        )
    return Cudnn(sizes, scale, "bias", weighs_masked, swallows)


def _sizes(match: AttentionMatch) -> tuple[int, ...]:
    size_of: dict[str, int] = {}
    for operand in (match.operands[role] for role in "qkv"):
        if min(operand.tensor.shape or (-1,)) < 1:
            raise LeftAlone(
                "cuDNN needs every size when the step is traced: give it batches of one fixed size"
            )
        given = {**dict.fromkeys(match.batch, 1), **dict(zip(operand.axes, operand.tensor.shape or ()))}
        if any(size_of.setdefault(name, size) != size for name, size in given.items()):
            raise LeftAlone("cuDNN needs queries, keys and values for each head")
    if size_of[KEY] == 1:
        raise LeftAlone("cuDNN needs more than one key")
    width = size_of[spec.WIDTH]
    if width != size_of[spec.VALUE_WIDTH] or width % 8 or width > _WIDEST:
        raise LeftAlone(f"cuDNN needs keys and values of one width, a multiple of 8 up to {_WIDEST}")
    return tuple(size_of[name] for name in match.batch + QUERY + KEY + spec.WIDTH)


def _is_number(op: ChainOp, value: Any) -> bool:
    return op.kind not in SELECTIONS and value is not None and np.size(value) == 1


def _factors(ops: Sequence[ChainOp], values: dict[ChainOp, Any], match: AttentionMatch) -> tuple[float, Any]:
    """What they multiply a matrix by: a number, and masks of zeros and ones."""
    scale, masks = 1.0, set()
    for op in (op for op in ops if op.kind not in ("add", "sub")):
        value = values[op]
        if _is_number(op, value):
            number = float(np.ravel(value)[0])
            scale = scale * number if op.kind == "mul" else scale / number if number else math.inf
        elif op.kind in SELECTIONS or (
            op.kind == "mul" and value is not None and np.isin(value, (0, 1)).all()
        ):
            masks.add((op.kind, op.operand, match.inner[op.result]))
        else:
            raise LeftAlone("cuDNN needs a scale that is one constant")
    if not 0 < scale < math.inf:
        raise LeftAlone("cuDNN needs a scale that is positive")
    return scale, masks


def _check_other_phases(match: AttentionMatch, values: dict[ChainOp, Any], scale: float, masks: Any) -> None:
    """Checks that the gradient is cuDNN's, and that after the softmax only the same masks come again."""
    after = match.phases[spec.PROBABILITIES]
    again = _factors(after, values, match)
    if not all(map(is_factor, after)) or again not in ((1, set()), (1, masks)):
        raise LeftAlone("cuDNN cannot change the probabilities before it applies them")
    for phase, expected in ((spec.PROBABILITY_GRADIENT, again), (spec.SCORE_GRADIENT, (scale, masks))):
        ops = match.phases.get(phase)
        found = expected if ops is None else _factors(ops, values, match)
        is_same = math.isclose(found[0], expected[0], rel_tol=1e-5) and found[1] == expected[1]
        if not (is_same and all(map(is_factor, ops or ()))):
            raise LeftAlone("its gradient is not the usual one")


def _may_swallow(op: ChainOp, value: Any, ranges: Ranges) -> bool:
    """Whether it may add a mask so large that float32 loses the scores beside it."""
    if op.kind not in ("add", "sub") or op.operand is None:
        return False
    if value is not None:
        return bool(np.abs(value).max() > -_HARMLESS)
    # A mask that is made elsewhere looks like an ordinary value.
    return not -_MASKED / 10 <= ranges[op.operand].size <= -_HARMLESS


def _constant_mask(
    match: AttentionMatch, values: dict[ChainOp, Any], shape: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """What the steps make of scores of zero, and where the scores count at all."""
    order = match.batch + QUERY + KEY
    bias, is_live = np.zeros(shape, np.float32), np.array(True)
    for op in match.phases[spec.SCORES]:
        value, names = (
            np.asarray(values[op] if op.operand else np.float32(op.constant)),
            match.inner[op.result],
        )
        value = np.array(value, ndmin=len(names)).transpose(list(map(names.index, order)))
        if op.kind in SELECTIONS:
            is_kept = value == (op.kind == "keep")
            bias, is_live = np.where(is_kept, bias, np.float32(op.constant)), is_live & is_kept
        else:
            with np.errstate(all="ignore"):
                bias = _ARITHMETIC[op.kind](bias, value)
            is_live = is_live & (value != 0 if op.kind == "mul" else True)
    bias, is_live = np.broadcast_arrays(bias, is_live)
    return bias, is_live
