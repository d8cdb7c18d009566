"""Writes docs/reference.md from the docstrings. `make docs` runs it, and a test says when that is due."""

from __future__ import annotations

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any, Iterator

import castwise
from castwise.base import files
from castwise.graph_rewrite.options.table import OPTIONS

PAGE = Path(__file__).with_suffix(".md")
SECTIONS = {
    "Turning it on": (
        "enable disable initialize function autocast session_config rewrite apply_plan keep_dtype_scope"
    ),
    "Plans, rules and checks": "plans Plan Policy tune compare",
    "Loss scaling": (
        "LossScaleOptimizer ExponentialUpdateLossScaleManager FixedLossScaleManager LossScaleLogger"
    ),
    "Fused optimizers and ops": "FusedAdam FusedSGD ops.all_finite ops.unscale_and_check ops.stock_ops",
}


def page() -> str:
    blocks = ["# API reference", "`make docs` writes this page from the docstrings."]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            blocks += _entry(name)
    blocks += ["## Options", "Each function with `**options` takes these keywords."]
    blocks.append("\n".join(f"- `{key}`: {text}." for key, (_, text) in OPTIONS.items()))
    return "\n\n".join(blocks) + "\n"


def _entry(name: str) -> Iterator[str]:
    owner, _, last = name.rpartition(".")
    thing = getattr(getattr(castwise, owner) if owner else castwise, last)
    yield f"### `castwise.{name}`"
    # Only castwise makes plans.
    if thing is not castwise.Plan:
        call = name + _parameters(thing.__init__ if inspect.isclass(thing) else thing)
        yield f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"
    text = (inspect.getdoc(thing) or "").partition("\n\nOptions, as at every")[0]
    yield _markdown(text)
    members = "\n".join(_members(thing)) if inspect.isclass(thing) else ""
    if members:
        yield members


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        is_method = inspect.isroutine(member)
        text = (
            (is_method or isinstance(member, property))
            and not name.startswith("_")
            and inspect.getdoc(getattr(kind, name))
        )
        if text:
            call = _parameters(getattr(kind, name)) if is_method else ""
            yield f"- `{name}{call}`: {_markdown(' '.join(text.split()))}"


def _parameters(function: Any) -> str:
    """Without annotations, which are text in some places and objects in others."""
    given, shown = inspect.signature(function).parameters, []
    for name, each in given.items():
        if name == "self" or ("policy" in given and name in OPTIONS and each.kind is each.KEYWORD_ONLY):
            continue
        is_plain = each.default is each.empty or isinstance(
            each.default, (str, int, float, tuple, type(None))
        )
        shown.append(each.replace(annotation=each.empty, default=each.default if is_plain else ...))
    if "policy" in given:
        shown.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def _markdown(text: str) -> str:
    text, _, arguments = re.sub(r"2\*\*\d+", r"`\g<0>`", text).partition("Args:\n")
    return text + re.sub(r"(?m)^(\w+):", r"- `\1`:", textwrap.dedent(arguments))


if __name__ == "__main__":
    files.write_atomically(PAGE, page())
