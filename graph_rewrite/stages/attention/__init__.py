"""Replaces attention, and its gradient, by ops that never store the scores.

It matches the float32 graph by its data flow, and rewrites the lowered one, so the precision stage has chosen
the types. On a CPU the ops are castwise's own. On a GPU they are XLA's calls of cuDNN.
"""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import decide

STAGE = Stage("attention", Reach.LOWERED, each_body(decide.decide))
