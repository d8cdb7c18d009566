"""Splits the remapper's fused matrix ops into their parts, where it ran before us.

That happens only under a config entry written by hand, or in a graph that was saved optimised. Each part
gets a decision of its own, and Grappler's second round fuses again whatever this machine can run fused.
"""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import apply, decide

STAGE = Stage("unfuse", Reach.UNANALYSED, each_body(decide.decide), apply.apply)
