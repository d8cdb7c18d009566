"""The terms in which attention is described.

Axes are named by letters. Those of the batch, which include the heads, are in lower case.
"""

from __future__ import annotations

from typing import NamedTuple

QUERY, KEY, WIDTH, VALUE_WIDTH = "QKDE"
# The last two axes of each operand. A gradient has those of its operand, and `out` those of `dy`.
MATRICES = {"q": QUERY + WIDTH, "k": KEY + WIDTH, "v": KEY + VALUE_WIDTH, "dy": QUERY + VALUE_WIDTH}
RESULTS = {"out": "dy", "dq": "q", "dk": "k", "dv": "v"}
# The matrices that steps may change, numbered as in ops/csrc/attention/head.h.
SCORES, PROBABILITIES, PROBABILITY_GRADIENT, SCORE_GRADIENT = range(4)
# `keep` puts its constant where its mask is false, and `drop` where it is true.
SELECTIONS = ("keep", "drop")


class Step(NamedTuple):
    """An elementwise op: mul, div, add, sub or a selection. Without an `operand`, it takes the constant."""

    phase: int
    op: str
    operand: str
    # Those of the matrix at this point, to which the operand is broadcast.
    axes: str
    # Of the operand, with -1 for a size that is unknown.
    shape: tuple[int, ...]
    # As text, because JSON has no infinity.
    constant: str


class Cudnn(NamedTuple):
    # The sizes of the batch's axes, the queries, the keys and the width.
    sizes: tuple[int, ...]
    scale: float
    # What the steps amount to beside the scale: "none", "causal" or "bias".
    mask: str
    # Whether selected-out keys may still get weight, as in a row that is masked as a whole.
    weighs_masked: bool = False
    # Whether an added mask may be so large that float32 loses the scores beside it.
    swallows: bool = False
