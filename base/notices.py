"""Messages to the user, through the `castwise` logger, which prints unless the program configures it."""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
import traceback

_logger = logging.getLogger("castwise")
_SAID = "CASTWISE_SAID"
_said: set[str] = set(json.loads(os.environ.get(_SAID, "[]")))
_lock = threading.Lock()


def debug(message: str) -> None:
    _logger.debug("castwise: %s", message)


def info(message: str) -> None:
    _say(logging.INFO, message)


def warn(message: str) -> None:
    _say(logging.WARNING, message)


def info_once(message: str, key: str | None = None) -> None:
    """A repeat, or another message with the same `key`, is logged at the DEBUG level."""
    (info if _is_new(key or message) else debug)(message)


def warn_once(message: str, key: str | None = None) -> None:
    """Warns unless this process has already given the message, or another with the same `key`."""
    if _is_new(key or message):
        warn(message)


def has_said(key: str) -> bool:
    return key in _said


def handed_on() -> dict[str, str]:
    """Environment variables that keep a child process from repeating this one's once-only messages."""
    return {_SAID: json.dumps([key for key in sorted(_said) if len(key) < 1000][:50])}


def forget() -> None:
    """Lets every once-only warning be given again."""
    with _lock:
        _said.clear()


def _is_new(key: str) -> bool:
    with _lock:
        new = key not in _said
        _said.add(key)
    return new


def _say(level: int, message: str) -> None:
    # The root logger's default level would hide the line that says what was lowered, so only a
    # level set on our own logger filters.
    if level < _logger.level:
        return
    if _is_configured():
        frame, line = next(
            place for place in traceback.walk_stack(None) if place[0].f_globals is not globals()
        )
        source = frame.f_code.co_filename
        _logger.handle(
            _logger.makeRecord(_logger.name, level, source, line, "castwise: %s", (message,), None)
        )
    else:
        print(f"castwise: {'warning: ' * (level >= logging.WARNING)}{message}", file=sys.stderr, flush=True)


def _is_configured() -> bool:
    """Whether the program has chosen where logs go. absl's handler for stderr comes unasked."""
    handlers = _logger.handlers + logging.root.handlers * _logger.propagate
    return any(
        getattr(getattr(handler, "python_handler", None), "stream", None) is not sys.stderr
        for handler in handlers
    )
