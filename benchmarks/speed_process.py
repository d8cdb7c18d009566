"""A process that holds one module's Subject, and is ended if it takes too much time or memory."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import re
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# Forking from a process that has imported TensorFlow, but never run it, saves seconds for each variant.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tensorflow", "keras"])
_SECONDS_BETWEEN_LOOKS = 0.25
_RESERVED_BYTES = 1.5e9


class Stopped(Exception):
    """The process has ended, for the reason given."""


class CappedProcess:
    def __init__(self, gigabytes: float, module: str = "speed_subject") -> None:
        self._gigabytes = gigabytes
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, module), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        try:
            self._pipe.send((method, arguments))
            self._wait(seconds)
            succeeded, result = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise Stopped(f"crashed with status {self._process.exitcode}") from None
        if not succeeded:
            self._stop(f"failed: {result}")
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            answered = self._pipe.poll(_SECONDS_BETWEEN_LOOKS)
            if self._resident_bytes() > self._gigabytes * 1e9:
                self._stop(f"stopped: it took more than {self._gigabytes:g} GB")
            if _available_bytes() < _RESERVED_BYTES:
                self._stop("stopped: the machine was running out of memory")
            if answered:
                return
            if time.monotonic() > deadline:
                self._stop(f"crawls: stopped after {seconds:.1f} s in one call")

    def _resident_bytes(self) -> int:
        return int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGE_SIZE"
        )

    def _stop(self, reason: str) -> None:
        self.close()
        raise Stopped(reason)


def _available_bytes() -> int:
    return int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024


def _serve(pipe: Connection, module: str) -> None:
    try:
        subject = importlib.import_module(module).Subject()
        while True:
            method, arguments = pipe.recv()
            pipe.send((True, getattr(subject, method)(*arguments)))
    except EOFError:
        return
    except Exception as error:
        # TensorFlow puts the cause after the stack trace.
        lines = [line.strip() for line in str(error).splitlines() if line.strip() and "[[" not in line]
        pipe.send((False, f"{type(error).__name__}: {''.join(lines[-1:])[:160]}"))
