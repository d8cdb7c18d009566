"""Shows how far a long job has got, and stops it between two steps: at its budget, or on Ctrl-C."""

from __future__ import annotations

import math
import signal
import threading
import time
from typing import Any

import tqdm

_STEPS = "castwise {desc} [{elapsed}{postfix}]"
_BUDGET = "castwise {desc} |{bar:20}| {n:.0f} of at most {total:.0f} s{postfix}"
# A job that is over by then shows nothing.
_DELAY = 1.0


class OutOfTime(Exception):
    pass


class Progress:
    """A progress bar that defers a first Ctrl-C to the next `step`, since TensorFlow could swallow it."""

    def __init__(self, job: str, quiet: bool, budget: float = math.inf) -> None:
        self._start, self._budget = time.monotonic(), budget
        self._interrupted = False
        # The job has nothing to give yet, so the budget does not stop it.
        self.must_go_on = False
        self.task = ""
        limits = {"total": budget, "bar_format": _BUDGET} if math.isfinite(budget) else {"bar_format": _STEPS}
        # None leaves it out where the stream is no terminal.
        self._bar = tqdm.tqdm(
            desc=job, disable=quiet or None, delay=_DELAY, leave=False, miniters=0, **limits
        )

    def __enter__(self) -> Progress:
        is_main = threading.current_thread() is threading.main_thread()
        self._handles = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._handles:
            signal.signal(signal.SIGINT, self._interrupt)
        return self

    def __exit__(self, *_: Any) -> None:
        if self._handles:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self._bar.close()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self._budget - self.elapsed

    def step(self, what: str) -> None:
        """Says what comes next. Raises `KeyboardInterrupt` or `OutOfTime` if it should not."""
        if self._interrupted:
            raise KeyboardInterrupt
        if self.left <= 0 and not self.must_go_on:
            raise OutOfTime
        self._bar.set_postfix_str(f"{self.task}: {what}" if self.task else what, refresh=False)
        self._bar.update(min(self.elapsed, self._budget) - self._bar.n)

    def _interrupt(self, *_: Any) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        self._interrupted = True
