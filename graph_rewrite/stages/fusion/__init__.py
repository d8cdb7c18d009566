"""Replaces chains of cheap ops on large CPU tensors by ops that run each chain in one pass over memory."""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import decide

STAGE = Stage("fusion", Reach.LOWERED, each_body(decide.decide))
