"""How a converted graph stores its weights: once each, and in 16 bits if the user asks.

Readers get the type that they had from a Cast.
"""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import apply, decide

STAGE = Stage("weights", Reach.MAIN, each_body(decide.decide), apply.apply)
