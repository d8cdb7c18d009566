"""Moves a bias from the input of a fused batch norm to its means.

A norm subtracts the mean again, so `norm(x + b, mean)` is `norm(x, mean - b)`, and its new mean lacks `b`.
It can then read a matrix op's 16 bits, however large the bias is, and a pass over the tensor is saved.
"""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import apply, decide

STAGE = Stage("norms", Reach.UNANALYSED, each_body(decide.decide), apply.apply)
