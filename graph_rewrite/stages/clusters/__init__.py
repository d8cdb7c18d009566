"""Keeps the ops out of XLA's clusters that may give another result there."""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import apply, decide

STAGE = Stage("clusters", Reach.ALL, each_body(decide.decide), apply.apply)
