"""Which nodes a setting covers, through calls, branches, loops and gradients."""

from __future__ import annotations

import re
from typing import Iterable

from . import functions, naming
from .body import Body
from .view import Node

# What Grappler puts before the names in a branch or loop that it inlines.
_INLINED = re.compile(r".*/_\d+/")


class Scopes:
    """A scope that begins with a slash is a whole name scope; any other may lie at any depth. None is all."""

    def __init__(self, scopes: Iterable[str]) -> None:
        self._whole = tuple(f"{scope[1:]}/" for scope in scopes if scope.startswith("/"))
        self._parts = [f"/{scope}/" for scope in scopes if not scope.startswith("/")]
        self._states: dict[Body, tuple[bool, bool]] = {}

    def cover(self, body: Body, node: Node) -> bool:
        if not (self._whole or self._parts):
            return True
        is_covered, has_outer_names = self._state(body)
        if is_covered or any(part in f"/{node.name}" for part in self._parts):
            return True
        name = node.name[len(naming.gradient_scope(node.name)) :]
        return has_outer_names and any(
            form.startswith(self._whole) for form in (name, _INLINED.sub("", name))
        )

    def _state(self, body: Body) -> tuple[bool, bool]:
        if body not in self._states:
            self._states[body] = self.below(*body.caller) if body.caller else (False, True)
        return self._states[body]

    def below(self, body: Body, call: Node) -> tuple[bool, bool]:
        """Whether all of a callee is covered, and whether its names go on from the outermost function's."""
        if self.cover(body, call):
            return True, False
        return False, call.op in (*functions.BRANCHES, *functions.LOOPS) and self._state(body)[1]
