"""The planner's working state: a choice for each node of a body, and where its casts go."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, NamedTuple

from castwise.graph_rewrite.analysis.scaling import Unscaled
from castwise.graph_rewrite.analysis.sensitivity import Sensitivity
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Node, Tensor


class Choice(NamedTuple):
    reason: str
    detail: str = ""
    dtype: str = FLOAT32
    emulated: bool = False
    # A 16-bit type that the results of a float32 op are rounded to.
    round_results: str | None = None
    # A lowered op's results are not rounded.
    float32_results: bool = False
    # The user's rule wants it to follow its input whatever its consumers need.
    insisted: bool = False
    # The inputs of a matrix op, by index, that are gradients for castwise to scale.
    scaled: tuple[int, ...] = ()

    @property
    def lowered(self) -> bool:
        return self.dtype != FLOAT32


class Shared(NamedTuple):
    """What the planners of all bodies know."""

    needs: Sensitivity
    # The products that get a float32 result where that is free, and those that must have one.
    logits: set[Node]
    last: set[Node]
    # The products that `auto` leaves alone, since they are no part of a network.
    outside: set[Node]
    # A matrix op that the program's author has written in 16 bits, if there is one.
    written_in_16_bits: Node | None
    # Ops in the backward pass whose terms cancel.
    exact: set[Node]
    # The gradients of the matrix ops that the user keeps in float32.
    pinned: set[Node]
    # The gradients that have no loss scale. Only float16 needs to know them.
    unscaled: Callable[[], Unscaled]
    # The choices for the bodies that have been planned.
    earlier: dict[Node, Choice]


class Entry(NamedTuple):
    """Where a tensor that is the same in every iteration comes into its loop, as in `edits.Hoist`."""

    enter: Node
    is_read: bool


@dataclass
class Choices:
    of: dict[Node, Choice] = field(default_factory=dict)
    # Nodes that a second pass could decide otherwise, once their surroundings have changed.
    settled: set[Node] = field(default_factory=set)
    # The matrix ops that the rule "allow" would lower.
    open_to_rules: set[Node] = field(default_factory=set)
    # The inputs, by index, whose cast must wait until the node could have run.
    ordered: dict[Node, list[int]] = field(default_factory=dict)
    # The ops that would follow their input, but for a gradient that has no loss scale.
    unscaled_followers: set[Node] = field(default_factory=set)
    hoisted: dict[Tensor, Entry] = field(default_factory=dict)
    # For the Enter of an empty list that is to hold 16 bits, their type.
    narrowed_lists: dict[Node, str] = field(default_factory=dict)
    # Recurrent ops that would be lowered, were their partner not in another function.
    apart: list[Node] = field(default_factory=list)

    def dtype(self, tensor: Tensor) -> str:
        """The type that the tensor's consumers are offered."""
        choice = self.of.get(tensor.node)
        if choice is None or choice.float32_results or choice.scaled or not tensor.slot.lowerable:
            return FLOAT32
        return choice.round_results or choice.dtype

    def is_stored_in_16_bits(self, tensor: Tensor) -> bool:
        choice = self.of[tensor.node]
        return choice.lowered and not choice.emulated and self.dtype(tensor) != FLOAT32
