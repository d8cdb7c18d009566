"""What the run-time check has measured for one graph, as the pass is told of it."""

from __future__ import annotations

from typing import NamedTuple

RAW_INPUTS = "it reads raw inputs, on which it could not be checked"


class Kept(NamedTuple):
    """An op that has to stay in float32."""

    # As `naming.as_written` gives it.
    name: str
    reason: str
    detail: str
    # An op that loses too much takes its gradients with it. One that is only slow does not.
    is_slow: bool = False


class Findings(NamedTuple):
    kept: tuple[Kept, ...] = ()
    # The shapes that the inputs had, each after its function's name and its own. The function's is empty for
    # the outermost one's arguments, for feeds and for the elements of iterators.
    shapes: tuple[tuple[str, str, tuple[int, ...]], ...] = ()
    # If `auto`'s plan as a whole was no faster than float32, the measurement.
    slower: str = ""
    # How often they have changed since the graph first ran. Each time, TensorFlow has to prepare it anew.
    generation: int = 0

    def shapes_in(self, function: str) -> dict[str, tuple[int, ...]]:
        """The shapes for a pass over this function, whose own arguments come before others of their names."""
        return {name: shape for owner in ("", function) for f, name, shape in self.shapes if f == owner}
