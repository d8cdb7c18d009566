"""Shortens the lives of large tensors, above all the float32 ones that the backward pass reads.

A tensor that would wait long for its next reader is dropped, and computed again just before that
reader from smaller tensors that are kept instead. Only cheap ops that always give the same result are
repeated, so no number changes. Control dependencies then hold the large ops to an order that needs
little memory; they also keep Grappler from merging a repeat with its original.
"""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import decide

STAGE = Stage("memory", Reach.LOWERED, each_body(decide.decide))
