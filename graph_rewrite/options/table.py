"""Each mode, stage and option, listed once. It imports no TensorFlow, so `--help` can read it."""

from __future__ import annotations

import functools
import inspect
import os
import textwrap
from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping, NamedTuple, TypeVar, Union, cast

from castwise.base.spelling import suggestion

if TYPE_CHECKING:
    from castwise.graph_rewrite.policy import Policy

F = TypeVar("F", bound=Callable[..., Any])
PathOption = Union[str, os.PathLike, None]
PolicyOption = Union["Policy", dict, PathOption]
ShapesOption = Union[Mapping[str, Iterable[int]], str, None]
StagesOption = Union[Iterable[str], None]


class Mode(NamedTuple):
    # None leaves the graph as it is, unless the device is to choose.
    dtype: str | None = None
    # The device chooses the type, and the cost model where to use it.
    automatic: bool = False
    # Whether the ops on the infer list follow their inputs into 16 bits.
    infers: bool = True
    # Every listed op is lowered, safe or not.
    forced: bool = False
    # The results of matrix ops are not rounded.
    float32_results: bool = False

    @property
    def uses_lists(self) -> bool:
        return self.automatic or bool(self.dtype and self.infers and not self.forced)


MODES = {
    "auto": Mode(automatic=True),
    "allow_mix_precision": Mode("float16"),
    "allow_mix_precision_fp16": Mode("float16"),
    "allow_mix_precision_bf16": Mode("bfloat16"),
    "allow_fp32_to_fp16": Mode("float16", infers=False),
    "cube_fp16in_fp32out": Mode("float16", infers=False, float32_results=True),
    "force_fp16": Mode("float16", forced=True),
    "must_keep_origin_dtype": Mode(),
    "force_fp32": Mode(),
    "allow_fp32_to_bf16": Mode(),
}
V2_MODES = {
    "mixed_float16": "allow_mix_precision",
    "mixed_bfloat16": "allow_mix_precision_bf16",
    "cube_fp16in_fp32out": "cube_fp16in_fp32out",
    "fp16": "force_fp16",
    "origin": "must_keep_origin_dtype",
}
STAGES = (
    *("unfuse", "norms", "precision", "clusters"),
    *("attention", "products", "memory", "checks", "matmuls", "fusion", "weights"),
)
# For each, what its flag takes and what it means.
OPTIONS = {
    "precision_mode": ("MODE", f"one of {', '.join(MODES)}"),
    "precision_mode_v2": ("MODE", f"in place of that, one of {', '.join(V2_MODES)}"),
    "policy": ("FILE", "your own rules by node name and op type, or the settings that tune has saved"),
    "modify_mixlist": ("FILE", "changes to the op lists, in Ascend's format"),
    "customize_dtypes": ("FILE", "types by node name and op type, in Ascend's format"),
    "target": ("DEVICE", "plan for cpu, cpu-bf16, cpu-amx or a GPU such as gpu-8.0, not for this machine"),
    "input_shapes": ("NAME:N,N;...", "the sizes to plan for, where the inputs leave them open"),
    "xla": ("on|off", "whether XLA compiles the graphs in clusters; by default it does for auto on a GPU"),
    "skip_stages": ("STAGE,...", f"the stages of the pass to switch off, among {', '.join(STAGES)}"),
    "verify": ("on|off", "whether to check each graph on its real inputs as it runs; by default it does"),
    "check_finite": ("on|off", "whether to fail at the first lowered op that gives inf or NaN, and name it"),
}
KEYS = tuple(OPTIONS)
TUNING_SECONDS = 120
FILE_KEYS = tuple(key for key, (takes, _) in OPTIONS.items() if takes == "FILE")


def entry_point(function: F) -> F:
    """Adds the options to its docstring, and has it say what a misspelt keyword was meant to be."""
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checking(*args: Any, **keywords: Any) -> Any:
        for key in (key for key in keywords if key not in known):
            raise TypeError(f"unknown option {key!r}{suggestion(key, known) or '; use ' + ', '.join(known)}")
        return function(*args, **keywords)

    lines = (
        textwrap.fill(f"    {key}: {text}.", 100, subsequent_indent=" " * 8)
        for key, (_, text) in OPTIONS.items()
    )
    checking.__doc__ = "\n".join(
        [inspect.getdoc(function) or "", "", "Options, as at every entry point:", *lines]
    )
    return cast(F, checking)
