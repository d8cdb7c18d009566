"""Turns speed.py's measurements into Markdown tables."""

from __future__ import annotations

import functools
import math
import statistics
from dataclasses import dataclass, field
from typing import Callable, Dict, Iterable, Iterator, Optional

from speed_variants import (
    ATTENTION_MEMORY,
    ATTENTION_SPEED,
    AWKWARD,
    BASELINE,
    CHECK_COST,
    GPU,
    GPU_ATTENTION_MODEL,
    GPU_ATTENTION_TARGET,
    KERAS,
    LEAST_SPEED,
    LONG,
    PEERS,
    SMALL_MODEL,
    TARGETS,
    UNEDITED_GPU_TARGET,
    VARIANTS,
    WORST_MODEL_TARGET,
)

TASKS = ("inference", "training")
# Rounding to bfloat16 moves a model's outputs by far more than this, and a new order of sums by far less.
_FLOAT32_NOISE = 5e-5


@dataclass
class Measurement:
    """Of one variant of one model."""

    # For each task, the seconds of a call in each round.
    seconds: dict[str, list[float]] = field(default_factory=dict)
    first_step: float | None = None
    outputs: list[float] = field(default_factory=list)
    # Why its process ended early, or what was wrong with its results.
    trouble: str = ""
    # The resident bytes of its process.
    peak: int | None = None


# By variant.
Model = Dict[str, Measurement]
Figure = Callable[[Model], Optional[float]]


def speedup(model: Model, task: str, variant: str, over: str = BASELINE) -> float | None:
    """The median of the rounds' own ratios, in which the machine's changing speed cancels."""
    ours, theirs = (model[name].seconds.get(task, []) if name in model else [] for name in (variant, over))
    return statistics.median(b / a for a, b in zip(ours, theirs)) if ours and theirs else None


def over_best_peer(model: Model, task: str, variant: str) -> float | None:
    return min(filter(None, (speedup(model, task, variant, peer) for peer in PEERS)), default=None)


def stays_in_float32(model: Model, variant: str) -> bool:
    ours, theirs = model[variant].outputs, model[BASELINE].outputs
    if not ours or not theirs:
        return False
    return max(abs(a - b) for a, b in zip(ours, theirs)) <= _FLOAT32_NOISE * max(map(abs, theirs))


def report(results: dict[str, Model], has_bfloat16: bool, family: str = KERAS) -> Iterator[str]:
    large = {name: model for name, model in results.items() if name != SMALL_MODEL}
    variants = [name for name in VARIANTS if any(name in model for model in results.values())]
    for task in reversed(TASKS):
        yield f"\n{task.capitalize()}: speed over float32. * marks a variant that lowered nothing.\n"
        rows = [_speed_row(results, task, variant) for variant in variants]
        yield from table(["", *results, "geometric mean"], [row for row in rows if any(row[1:])])

    yield "\nSeconds added to the first training step.\n"
    yield from table(["", *results], [_first_step_row(results, variant) for variant in variants])

    if family == LONG:
        yield "\nPeak memory of the process, in MB.\n"
        peaks = [
            [str((m[v].peak or 0) // 10**6) if v in m else "" for m in results.values()] for v in variants
        ]
        yield from table(["", *results], [[variant, *row] for variant, row in zip(variants, peaks)])

    comparisons = list(_comparisons(large, has_bfloat16, family))
    if comparisons:
        yield "\nAgainst the targets.\n"
        yield from table(["", *large, "geometric mean", "target", ""], comparisons)
    yield ""
    for variant in ("auto", "auto-target") if SMALL_MODEL in results else ():
        ratio = speedup(results[SMALL_MODEL], "training", variant)
        if ratio:
            added, outcome = 1 / ratio - 1, verdict(1 / ratio <= 1.03)
            yield f"- {variant} on {SMALL_MODEL} adds {added:+.1%} to a step (at most 3%): {outcome}"
    lead = over_best_peer(results.get(GPU_ATTENTION_MODEL, {}), "training", "auto-xla")
    if lead:
        outcome = f"(at least {GPU_ATTENTION_TARGET}): {verdict(lead >= GPU_ATTENTION_TARGET)}"
        yield f"- auto-xla on {GPU_ATTENTION_MODEL}: {lead:.2f} of the best peer {outcome}"
    for name, model in results.items():
        yield from (f"- {variant} on {name} {m.trouble}" for variant, m in model.items() if m.trouble)
    yield ""
    yield from (f"- {variant}: {VARIANTS[variant].description}" for variant in variants)


def _speed_row(results: dict[str, Model], task: str, variant: str) -> list[str]:
    def cell(model: Model) -> str:
        if variant not in model:
            return ""
        ratio = speedup(model, task, variant)
        if ratio is None:
            return model[variant].trouble.partition(":")[0].partition(" ")[0]
        if variant == BASELINE:
            return f"{statistics.median(model[variant].seconds[task]) * 1e3:.4g} ms"
        return f"{ratio:.2f}" + "*" * stays_in_float32(model, variant)

    mean = geometric_mean([speedup(m, task, variant) for name, m in results.items() if name != SMALL_MODEL])
    return [variant, *map(cell, results.values()), f"{mean:.2f}" if mean and variant != BASELINE else ""]


def _first_step_row(results: dict[str, Model], variant: str) -> list[str]:
    def cell(model: Model) -> str:
        ours, theirs = model[variant].first_step if variant in model else None, model[BASELINE].first_step
        if ours is None or theirs is None:
            return ""
        return f"({ours:.2f} in all)" if variant == BASELINE else f"{ours - theirs:+.2f}"

    return [variant, *map(cell, results.values())]


def _comparisons(models: dict[str, Model], has_bfloat16: bool, family: str) -> Iterator[list[str]]:
    def row(
        title: str, figure: Figure, target: str = "", is_met: Callable[..., bool] | None = None
    ) -> list[str]:
        ratios = [figure(model) for model in models.values()]
        mean = geometric_mean(ratios)
        if is_met is None:
            outcome = ""
        elif not has_bfloat16:
            outcome = "needs a bfloat16 CPU"
        else:
            outcome = verdict(is_met(mean, ratios)) if mean else "incomplete"
        cells = [f"{ratio:.2f}" if ratio else "" for ratio in (*ratios, mean)]
        return [title, *cells, target, outcome] if any(ratios) else []

    def training_row(variant: str) -> list[str]:
        title, target = f"training: {variant} over the best peer", TARGETS[family].get(variant)
        figure = functools.partial(over_best_peer, task="training", variant=variant)
        if target is None:
            return row(title, figure)
        wanted = f"{target:.2f}, each {WORST_MODEL_TARGET}"
        return row(
            title, figure, wanted, lambda mean, each: mean >= target and min(each) >= WORST_MODEL_TARGET
        )

    if family == GPU:
        unedited = functools.partial(speedup, task="training", variant="auto")
        wanted = f"{UNEDITED_GPU_TARGET:.2f}"
        first = row(
            "training: auto over float32", unedited, wanted, lambda mean, _: mean >= UNEDITED_GPU_TARGET
        )
        return filter(None, [first, training_row("auto"), training_row("auto-xla")])
    checks = [
        row(
            "step time with the run-time check over without",
            functools.partial(speedup, task="training", variant="unchecked", over="auto"),
            f"at most {CHECK_COST}",
            lambda mean, _: mean <= CHECK_COST,
        ),
        *(
            row(
                f"never slower: {task} under auto over float32",
                functools.partial(speedup, task=task, variant="auto"),
                f"each {LEAST_SPEED}",
                lambda _, each: min(each) >= LEAST_SPEED,
            )
            for task in reversed(TASKS)
        ),
    ]
    if family == AWKWARD:
        return filter(None, checks)
    fused = {
        task: functools.partial(speedup, task=task, variant="auto", over="no-attention") for task in TASKS
    }
    title = "{}: with fused attention over without".format
    if family == LONG:
        rows = [
            row(
                title("training"),
                fused["training"],
                f"{ATTENTION_SPEED}",
                lambda mean, _: mean >= ATTENTION_SPEED,
            ),
            row(title("inference"), fused["inference"]),
            row(
                title("peak memory"),
                _peak_ratio,
                f"{ATTENTION_MEMORY}",
                lambda mean, _: mean <= ATTENTION_MEMORY,
            ),
        ]
        return filter(None, rows)
    rows = [
        *checks,
        *(row(title(task), fused[task]) for task in reversed(TASKS)),
        training_row("auto"),
        training_row("fused-adam"),
        row(
            "inference: auto over the best peer",
            lambda model: over_best_peer(model, "inference", "auto"),
            "1.00",
            lambda mean, each: mean >= 1,
        ),
        row(
            "step time with loss scaling over without",
            lambda model: speedup(model, "training", "fused-adam", over="loss-scaled"),
            "at most 1.02",
            lambda mean, each: mean <= 1.02,
        ),
        row(
            "float16 step time with the pass's scale over the wrapper's",
            lambda model: speedup(model, "training", "f16-loss-scaled", over="f16"),
            "at most 1.02",
            lambda mean, each: mean <= 1.02,
        ),
    ]
    for task in reversed(TASKS):
        for variant in ("auto", "bf16"):
            figure = functools.partial(speedup, task=task, variant=variant, over=f"{variant}-unfused")
            rows.append(row(f"{task}: {variant} with fusion over without", figure))
    return filter(None, rows)


def _peak_ratio(model: Model) -> float | None:
    fused, unfused = (model[name].peak if name in model else None for name in ("auto", "no-attention"))
    return fused / unfused if fused and unfused else None


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def geometric_mean(ratios: list[float | None]) -> float | None:
    """None if a model is missing, since the mean of the rest would flatter."""
    if not ratios or None in ratios:
        return None
    return math.exp(statistics.mean(math.log(ratio) for ratio in ratios if ratio))


def table(header: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    for line in (header, ["-" * width for width in widths], *lines[1:]):
        yield "| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |"
