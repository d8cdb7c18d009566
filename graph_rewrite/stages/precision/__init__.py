"""Gives each op its type, and adds the casts between them."""

from castwise.graph_rewrite.stages import Reach, Stage

from . import apply, decide

STAGE = Stage("precision", Reach.ALL, decide.decide, apply.apply, decide.idle)
