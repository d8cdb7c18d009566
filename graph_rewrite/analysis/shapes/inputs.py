"""The sizes to plan for where a graph leaves them open: the `input_shapes` option, and else a guess."""

from __future__ import annotations

import json
import numbers
import re
from typing import Any, Mapping, Tuple

from tensorflow.core.framework import types_pb2

from castwise.base.spelling import suggestion
from castwise.base.tf import Shape
from castwise.graph_rewrite.graph import naming
from castwise.graph_rewrite.graph.sizes import ASSUMED_BATCH, ASSUMED_LENGTH
from castwise.graph_rewrite.graph.view import Tensor

InputShapes = Tuple[Tuple[str, Tuple[int, ...]], ...]

_FORMS = "{'ids': [8, 128]}, or as text 'ids:8,128;mask:8,128'"


def checked(option: Any) -> InputShapes:
    """The option, given as a mapping or as text."""
    if isinstance(option, str):
        option = _parsed(option)
    if not isinstance(option, Mapping):
        raise TypeError(f"input_shapes must map names to shapes, like {_FORMS}, not {option!r}")
    shapes = []
    for name, shape in option.items():
        sizes = tuple(shape) if hasattr(shape, "__iter__") else (None,)
        if not isinstance(name, str) or not all(map(_is_size, sizes)):
            raise ValueError(f"input_shapes needs a name and sizes from 1 to 2**31, not {name!r}: {shape!r}")
        shapes.append((name, tuple(map(int, sizes))))
    return tuple(shapes)


def batch_size_in(shapes: InputShapes) -> int | None:
    """Inputs nearly always share their batch, so naming one of them is enough."""
    return next((shape[0] for _, shape in shapes if shape), None)


def _is_size(size: Any) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and 0 < int(size) < 2**31


def _parsed(text: str) -> Any:
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        entries = [entry.strip().rsplit(":", 1) for entry in text.split(";") if entry.strip()]
        shapes = {name.strip(): [int(n) for n in re.split("[,x]", s.strip(" []()"))] for name, s in entries}
    except (ValueError, RecursionError):
        raise ValueError(f"cannot read input_shapes {text[:200]!r}: write it like {_FORMS}") from None
    if len(shapes) < len(entries):
        raise ValueError(f"input_shapes names an input twice: {text[:200]!r}")
    return shapes


class Inputs:
    """Fills in the open sizes of one program's tensors, and keeps a record of it.

    The `measured` shapes come from another graph of the model, whose inputs may have had other names.
    The `observed` ones are those of a call of this program.
    """

    def __init__(
        self,
        given: InputShapes = (),
        batch_size: int | None = None,
        measured: Mapping[str, tuple[int, ...]] | None = None,
        observed: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        self._observed = observed or {}
        self._measured = {} if given else measured or {}
        self._given = {_canonical(name): shape for name, shape in given}
        self._batch_size = batch_size or batch_size_in(given or tuple(self._measured.items()))
        self._seen: set[str] = set()
        self._conflicts: list[str] = []
        # By tensor name.
        self.assumed: dict[str, tuple[int, ...]] = {}

    def given(self, tensor: Tensor) -> Shape:
        """The user's shape for a tensor that comes from outside the graph, if it fits."""
        node, known = tensor.node, tensor.shape
        alias = node.attr("_user_specified_name")
        names = [tensor.name, *([alias.s.decode()] if alias else ())]
        self._seen.update(names)
        shape = next((self._given[name] for name in names if name in self._given), None)
        if shape is None:
            return self.observed(tensor) or self._like_measured(tensor, names)
        if known is not None and not _fits(known, shape):
            declared = [size if size >= 0 else None for size in known]
            self._conflicts.append(
                f"input_shapes gives {tensor.name!r} {list(shape)}, but its shape is {declared}"
            )
            return None
        self.assumed[tensor.name] = shape
        return shape

    def observed(self, tensor: Tensor) -> Shape:
        shape = self._observed.get(naming.as_written(tensor.name)) if self._observed else None
        return shape if shape and (tensor.shape is None or _fits(tensor.shape, shape)) else None

    def _like_measured(self, tensor: Tensor, names: list[str]) -> Shape:
        known = tensor.shape
        if not known or min(known) >= 0 or tensor.slot.dtype == types_pb2.DT_RESOURCE:
            return None
        fitting = [name for name, shape in self._measured.items() if _fits(known, shape)]
        if fitting:
            # Of `ids` and `decoder_ids`, the longer name says more.
            best = max(fitting, key=lambda name: len(name) * any(name in alias for alias in names))
            self.assumed[tensor.name] = self._measured[best]
        return self.assumed.get(tensor.name)

    def guess(self, name: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], bool]:
        """The shape without open sizes, and whether any of them rests on no word of the user's."""
        open_axes = [axis for axis, size in enumerate(shape) if size < 0]
        sizes = [size if size >= 0 else ASSUMED_LENGTH for size in shape]
        if open_axes[0] == 0:
            sizes[0] = self._batch_size or ASSUMED_BATCH
        self.assumed[name] = tuple(sizes)
        return tuple(sizes), open_axes != [0] or not self._batch_size

    def mistakes(self) -> list[str]:
        listed = f"; sizes are open in {', '.join(list(self.assumed)[:8])}" if self.assumed else ""
        return self._conflicts + [
            f"input_shapes names {name!r}, which is not an input{suggestion(name, self._seen) or listed}"
            for name in self._given
            if name not in self._seen
        ]


def _fits(known: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(known) == len(shape) and not any(0 <= a != b for a, b in zip(known, shape))


def _canonical(name: str) -> str:
    return name[:-2] if name.endswith(":0") else name
