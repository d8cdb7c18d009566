"""Keeps random ops out of XLA's clusters, since XLA draws other numbers from the same seed."""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import apply, decide

STAGE = Stage("clusters", Reach.ALL, each_body(decide.decide), apply.apply)
