"""Restates bfloat16 products that are one matrix product in disguise, where oneDNN runs that faster.

Each becomes an Einsum, which flattens its operands without copying them. The terms are the same, and
are summed in float32 as before.
"""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import apply, decide

STAGE = Stage("products", Reach.LOWERED, each_body(decide.decide), apply.apply)
