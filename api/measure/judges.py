"""Decides whether a run's results are within tolerance of float32's."""

from __future__ import annotations

import collections
import inspect
import math
import numbers
from typing import Any, Callable, NamedTuple, Union

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base.amounts import percent
from castwise.base.spelling import suggestion
from castwise.graph_rewrite.graph import functions, opinfo, walk
from castwise.graph_rewrite.graph.view import Graph
from castwise.verification.distances import Agreement, Difference, ratio

from .subjects import THE_LOSS, Subject

JudgeOption = Union[str, Callable[..., Any], None]
ERROR, TOP1, KL = _NAMES = ("error", "top1", "kl")
# Without a judge, this share of changed choices fails a run whose relative error is small.
_MANY_CHOICES = 0.05
_AFTER_LOGITS = opinfo.VIEWS | {"BiasAdd", "Add", "AddV2", "Mul", "RealDiv", "Cast", "StridedSlice"}
_LOGITS = opinfo.MATMULS | {"Einsum", "_FusedMatMul", "Softmax", "LogSoftmax"}


class Judge:
    """The measure of error that the user has chosen, and its tolerances."""

    def __init__(self, judge: JudgeOption, tolerance: float, gradient_tolerance: float = 0.25) -> None:
        for name, value in (("tolerance", tolerance), ("gradient_tolerance", gradient_tolerance)):
            if not (isinstance(value, numbers.Real) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a finite number above zero, not {value!r}")
        if not (judge is None or callable(judge) or judge in _NAMES):
            hint = suggestion(str(judge), _NAMES)
            raise ValueError(
                f"judge must be {', '.join(map(repr, _NAMES))} or a function, not {judge!r}{hint}"
            )
        if judge == TOP1 and tolerance >= 0.5:
            raise ValueError(
                f"for top1, tolerance is the share of choices that may change, not {tolerance!r}: "
                "0.02 asks for 98% agreement"
            )
        self.given, self.tolerance, self.gradient_tolerance = judge, tolerance, gradient_tolerance


class Verdict(NamedTuple):
    outputs_ok: bool
    ok: bool
    score: float
    text: str
    output_errors: dict[str, float]
    gradient_error: float | None
    gradient_errors: dict[str, float]
    top1_agreement: float | None
    kl_divergence: float | None
    # How many choices the agreement rests on, and the batch with the largest error.
    rows: int
    worst_batch: int


class Evaluation:
    """Accumulates one run's errors batch by batch, without keeping its results."""

    def __init__(self, judge: Judge, subject: Subject) -> None:
        self._judge, self._subject = judge, subject
        self._outputs: dict[str, Difference] = collections.defaultdict(Difference)
        self._gradients: dict[str, Difference] = collections.defaultdict(Difference)
        self._choices: dict[str, Agreement] = {}
        self._scores: list[float] = []
        self._worst = (0.0, 0)

    def add(self, batch: int, expected: tuple[dict, dict], actual: tuple[dict, dict], scale: float) -> None:
        """Adds one batch's outputs and gradients. The gradients of `actual` are `scale` times too large."""
        if not self._outputs:
            self._choices = {label: Agreement() for label in self._choosing(expected[0])}
        for label, wanted in expected[0].items():
            self._outputs[label].add(wanted, actual[0][label])
        for label, wanted in expected[1].items():
            self._gradients[label].add(wanted, actual[1][label], scale)
        for label, choices in self._choices.items():
            choices.add(expected[0][label], actual[0][label])
        errors = [*self._output_errors().values(), *(diff.by_size for diff in self._gradients.values())]
        if max(errors) > self._worst[0]:
            self._worst = max(errors), batch
        if callable(self._judge.given) and math.isfinite(max(errors)):
            self._scores.append(self._own_score(self._judge.given, batch, expected[0], actual[0]))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._worst[0])

    def verdict(self) -> Verdict:
        errors = self._output_errors()
        gradients, choices = self._gradients.values(), self._choices.values()
        squares = sum(diff.squared_errors for diff in gradients), sum(diff.squares for diff in gradients)
        overall = math.sqrt(ratio(*squares))
        changed = max((choice.changed for choice in choices), default=None)
        divergence = max(
            (choice.divergence for choice in choices if choice.divergence is not None), default=None
        )
        score, text = self._score(max(errors.values()), divergence)
        outputs_ok = score <= self._judge.tolerance
        if outputs_ok and self._judge.given is None and any(c.at_least > _MANY_CHOICES for c in choices):
            outputs_ok, text = False, f"{text}, but {percent(changed or 0)} of top-1 choices change"
        if gradients:
            text += f"; gradients {percent(overall)}"
        return Verdict(
            outputs_ok,
            outputs_ok and overall <= self._judge.gradient_tolerance,
            score,
            text,
            errors,
            overall if gradients else None,
            {label: diff.by_norm for label, diff in self._gradients.items()},
            None if changed is None else 1 - changed,
            divergence,
            min((choice.rows for choice in choices), default=0),
            self._worst[1],
        )

    def _output_errors(self) -> dict[str, float]:
        """Each output's error over its spread. A loss has no spread, so its error is over its size."""
        loss = next(iter(self._outputs)) if self._subject.loss == THE_LOSS else None
        return {
            label: diff.by_size if label == loss else diff.by_spread for label, diff in self._outputs.items()
        }

    def _score(self, error: float, divergence: float | None) -> tuple[float, str]:
        judge = self._judge.given
        if math.isinf(error) or judge in (None, ERROR):
            return error, f"error {percent(error)}"
        if judge == TOP1:
            worst = max(self._choices.values(), key=lambda choice: choice.at_most)
            return (
                worst.at_most,
                f"top-1 {1 - worst.changed:.1%} (on other data {1 - worst.at_most:.1%} or more)",
            )
        if judge == KL:
            return divergence or 0.0, f"KL {divergence:.2g}"
        score = float(np.mean(self._scores)) if self._scores else math.inf
        return score, f"{_name(judge)} {score:.3g}"

    def _choosing(self, outputs: dict[str, Any]) -> list[str]:
        """The outputs to take choices from. A judge that needs some takes the first that will do."""
        graph_def, tensors, judge = (
            self._subject.graph_def,
            self._subject.endpoints.outputs,
            self._judge.given,
        )
        kinds = {label: np.asarray(value).dtype.kind for label, value in outputs.items()}
        rows = [
            label
            for label, value in outputs.items()
            if kinds[label] == "f" and np.ndim(value) and np.shape(value)[-1] > 1
        ]
        found = [label for label in rows if "logits" in label]
        found = found or [label for label in rows if _holds_logits(graph_def, tensors[label])]
        if found or judge not in (TOP1, KL):
            return found
        chosen = [label for label in outputs if judge == TOP1 and kinds[label] in "biuOSU"]
        if not (chosen or rows):
            raise ValueError(
                f"the judge {judge!r} needs logits or probabilities, but no output of {self._subject.name} "
                "has two or more numbers along its last axis"
            )
        return (chosen or rows)[:1]

    def _own_score(self, judge: Callable[..., Any], batch: int, expected: dict, actual: dict) -> float:
        structure = self._subject.endpoints.structure
        arguments = [tf.nest.map_structure(results.get, structure) for results in (expected, actual)]
        try:
            parameters = inspect.signature(judge).parameters if inspect.isroutine(judge) else ()
            extra = {"batch": self._subject.batches[batch]} if "batch" in parameters else {}
            given = judge(*arguments, **extra)
        except Exception as error:
            raise ValueError(f"the judge {_name(judge)} raised {error!r} on batch {batch + 1}") from error
        score = np.asarray(given)
        if score.size != 1 or score.dtype.kind not in "biuf":
            raise TypeError(f"the judge {_name(judge)} must return one number or a bool, not {given!r:.80}")
        if score.dtype.kind == "b":
            return 0.0 if score.item() else math.inf
        return math.inf if np.isnan(score.item()) else float(score.item())


def _name(judge: Any) -> str:
    return str(getattr(judge, "__name__", type(judge).__name__))


def _holds_logits(graph_def: GraphDef, tensor: str) -> bool:
    """Whether it comes straight from a softmax or a matmul. A convolution may give an image."""
    library = {function.signature.name: function for function in graph_def.library.function}
    signatures = {name: function.signature for name, function in library.items()}
    result = Graph(graph_def.node, signatures).tensor(tensor)
    while result:
        result = walk.skip(result, _AFTER_LOGITS)
        callee = library.get(functions.plainly_called(result.node.proto)[0])
        if callee is None:
            return result.node.op in _LOGITS
        body = Graph(functions.to_nodes(callee, signatures), signatures)
        result = [node for node in body.by_name.values() if node.op == "_Retval"][result.port].inputs[0]
    return False
