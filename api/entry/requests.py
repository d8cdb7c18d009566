"""The rewrites that a function asks for while it is traced.

A request is a tag in the function's name, because TensorFlow names the functions that it derives for a
gradient after the original, and lets them inherit no attribute of ours.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import hashlib
from typing import Any

import tensorflow as tf

from castwise.base.tf import eager_context
from castwise.entry import compiling, precedence
from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.options.checked import Options


class Caller(enum.Enum):
    """The entry point that makes a request."""

    FUNCTION = enum.auto()
    MODEL = enum.auto()
    # For a function that Grappler will not see. It holds only while castwise is enabled.
    ENABLE = enum.auto()
    # `keep_dtype_scope` only wants the marks of a function's calls passed on to their callees.
    SCOPE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Request:
    """It leaves the process's setting out, since that may change before the function is called."""

    caller: Caller
    stated: Options
    scopes: tuple[str, ...] = ()
    # Whether a mode that it names keeps outer settings from its ops.
    claims: bool = False
    # False in a session or under XLA, where a function has no say in auto-clustering.
    may_cluster: bool = False

    @property
    def follows_process(self) -> bool:
        return self.caller is Caller.ENABLE or not self.stated.names_mode

    @property
    def covers_function(self) -> bool:
        return self.caller is not Caller.SCOPE and not self.scopes

    def options(self, process: Options | None, is_export: bool) -> Options | None:
        """None if it asks for nothing under this setting of the process's."""
        if self.caller is Caller.SCOPE:
            return self.stated
        # An export should not depend on this machine, unless the function itself is castwise's.
        if (is_export and self.caller is not Caller.FUNCTION) or (
            self.caller is Caller.ENABLE and not process
        ):
            return None
        options = precedence.under(process, self.stated)
        # What `auto` leaves alone on this machine, `castwise convert` may lower for another.
        claims = self.claims and options.names_mode and not (options.mode.automatic and is_export)
        options = dataclasses.replace(options, scopes=self.scopes, claims=claims)
        if not self.may_cluster:
            return dataclasses.replace(options, xla=False)
        config = copy.deepcopy(eager_context.config())
        return compiling.settle(options, config, unasked=self.caller is not Caller.FUNCTION)


BY_ENABLE = Request(Caller.ENABLE, precedence.NO_SETTING)
_TRACED_HERE = "castwise_tagged"
# By tag. Each has the number of settings around it in that function, and the innermost comes first.
_by_tag: dict[str, list[tuple[int, Request]]] = {}


def add(graph: tf.Graph, depth: int, request: Request) -> None:
    earlier = _tagged(graph.name)
    peers = merged([peer for level, peer in earlier if level == depth], request)
    requests = [*(pair for pair in earlier if pair[0] != depth), *((depth, peer) for peer in peers)]
    requests.sort(key=lambda pair: (-pair[0], not pair[1].scopes))
    # By content, so that a function loaded from a file cannot pick up another's options.
    tag = "_cw" + hashlib.sha256(repr(requests).encode()).hexdigest()[:8]
    _by_tag[tag] = requests
    graph.name = bridge.TAG.sub("", graph.name) + tag
    setattr(graph, _TRACED_HERE, True)


def of(graph: tf.Graph) -> list[Request]:
    tagged = [request for _, request in _tagged(graph.name)]
    is_loaded = not (hasattr(graph, _TRACED_HERE) or graph.name.startswith(("__forward_", "__backward_")))
    # A loaded graph has the name that it was traced with, but only a function's own setting is exported.
    if is_loaded and any(request.caller is not Caller.FUNCTION for request in tagged):
        graph.name = bridge.TAG.sub("", graph.name)
        return []
    return tagged


def merged(requests: list[Any], new: Request | Options) -> list[Any]:
    """Joins requests that differ only in their scopes, so that one pass serves them."""
    for index, old in enumerate(requests):
        if dataclasses.replace(old, scopes=new.scopes) == new:
            scopes = tuple(sorted({*old.scopes, *new.scopes})) if old.scopes and new.scopes else ()
            return [*requests[:index], dataclasses.replace(old, scopes=scopes), *requests[index + 1 :]]
    return [*requests, new]


def _tagged(function_name: str) -> list[tuple[int, Request]]:
    tag = bridge.TAG.search(function_name)
    return _by_tag.get(tag.group(), []) if tag else []
