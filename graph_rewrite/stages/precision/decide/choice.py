"""The planner's working state: a choice for each node of a body, and where its casts go."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Node, Tensor

# The reasons that other modules go by.
USER_RULE = "your rule says so, which overrides the analysis"
OUT_OF_SCOPE = "it is outside the initialized model"
COSTLY = "its casts would cost more than it gains"


class Choice(NamedTuple):
    """The type of one node, and why it has it."""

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
    # It is known to be slower or wrong in 16 bits, so the plan advises no rule for it.
    is_final: bool = False

    @property
    def lowered(self) -> bool:
        return self.dtype != FLOAT32


class LoopEntry(NamedTuple):
    """Where a tensor that is the same in every iteration comes into its loop, as in `patches.Hoist`."""

    enter: Node
    is_read: bool


@dataclass
class Choices:
    """The choices for one body."""

    of: dict[Node, Choice] = field(default_factory=dict)
    # The infer-list ops that may be lowered, each with the choice that it then gets.
    candidates: dict[Node, Choice] = field(default_factory=dict)
    # Nodes to mark as rewritten, since a second pass could decide otherwise among their new surroundings.
    to_mark: set[Node] = field(default_factory=set)
    # The matrix ops that the rule "allow" would make faster.
    open_to_rules: set[Node] = field(default_factory=set)
    # The inputs, by index, whose cast must wait until the node could have run.
    ordered: dict[Node, list[int]] = field(default_factory=dict)
    # The infer-list ops that would be lowered, but for a gradient that has no loss scale.
    unscaled_infer_ops: set[Node] = field(default_factory=set)
    hoisted: dict[Tensor, LoopEntry] = field(default_factory=dict)
    # For the Enter of an empty TensorList that is to hold 16 bits, their type.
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
