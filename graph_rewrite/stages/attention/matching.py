"""Finds the attention around a Softmax, with its gradient, and proves that it has no other consumers."""

from __future__ import annotations

import string
from typing import Callable, Container, Iterable, Iterator, NamedTuple

from castwise.graph_rewrite.graph import constants, matmul, naming, opinfo
from castwise.graph_rewrite.graph.transposes import untransposed
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.graph.walk import consumers, reachable
from castwise.graph_rewrite.rewrite.pattern import Op

from . import chains, spec
from .chains import Chain, ChainOp
from .spec import KEY, QUERY, VALUE_WIDTH, WIDTH

# The place of a matmul's result, after those of its operands.
_RESULT = 2
# The most nodes that a search visits, which keeps the stage linear.
_NEARBY = 200
_TERMS = Op("Mul", "g", "weights", name="terms", shared=True)
_CENTRING = Op("Sub", "g", Op("Sum", _TERMS, "axes", keep_dims=True, shared=True))
_BETWEEN = "an op between its products and its softmax is neither a scale nor a mask"
_AXES = "its softmax is not over the keys, or its axes are not those of attention"
_GRADIENT = "its gradient is not the usual one"


class LeftAlone(Exception):
    """The attention cannot be fused, for the reason in the message."""


class MatmulInput(NamedTuple):
    node: Node
    place: int
    axes: str

    @property
    def tensor(self) -> Tensor:
        return self.node.inputs[self.place]


class AttentionMatch:
    """The attention around a Softmax; raises `LeftAlone` if there is none. Only `live` consumers count."""

    def __init__(self, softmax: Node, graph: Graph, live: Container[Node]) -> None:
        self.softmax = softmax
        self.batch = ""
        self.operands: dict[str, MatmulInput] = {}
        self.results: dict[str, tuple[Node, str]] = {}
        # For each matrix that `edits` numbers, the ops that are applied to it.
        self.phases: dict[int, list[ChainOp]] = {}
        # Every tensor that would no longer be computed, with its axes.
        self.inner: dict[Tensor, str] = {}
        # The consumers that want only an inner tensor's shape, with the index of that input.
        self.measures: list[tuple[Node, int]] = []
        self._graph, self._live = graph, live
        self._same_shape: set[Tensor] = set()
        self._ends: set[tuple[Node, int]] = set()
        self._centred: dict[Tensor, tuple[Tensor, Chain]] = {}

        self._find_scores()
        for node, index in self._nearby_matmul_uses():
            self._add_end(node, index)
        if not self.results:
            raise LeftAlone(_BETWEEN)
        # After a softmax over the queries, the result and the values' gradient look like each other.
        out = self.results.get("out")
        if out is None or (naming.gradient_scope(out[0].name) and not naming.gradient_scope(softmax.name)):
            raise LeftAlone(_AXES)
        self._check_consumers()

    def _trace(self, top: Tensor, is_root: Callable[[Tensor], bool]) -> Chain | None:
        return chains.trace(top, is_root, self._graph.fed)

    def _add_chain(self, chain: Chain, known: Tensor, names: str) -> None:
        # A jacobian's gradients have one more axis than the probabilities.
        if len(chain.order[known] or ()) != len(names):
            raise LeftAlone(_GRADIENT)
        self.inner.update(chain.axes(known, names))
        self._same_shape.update(chain.same_shape)

    def _set_phase(self, phase: int, ops: list[ChainOp]) -> None:
        if self.phases.setdefault(phase, ops) != ops:
            raise LeftAlone(_GRADIENT)

    def _set_operand(self, role: str, operand: MatmulInput) -> None:
        first = self.operands.setdefault(role, operand)
        if set(operand.axes) - set(self.batch) != set(spec.MATRICES[role]):
            raise LeftAlone(_AXES)
        # Grappler folds a Transpose into some matmuls and not others.
        is_fed = self._graph.fed.__contains__
        if len({untransposed(use.tensor, use.axes, is_fed) for use in (first, operand)}) > 1:
            raise LeftAlone(_GRADIENT)

    def _find_scores(self) -> None:
        top = self.softmax.inputs[0]
        chain = self._trace(top, lambda tensor: is_matmul(tensor.node))
        if chain is None:
            raise LeftAlone(_BETWEEN if top.shape else "the rank of its scores is unknown")
        node, letters = chain.root.node, string.ascii_lowercase[: len(chain.order[top] or ()) - 1]
        found = _name_axes(node, _RESULT, chain.axes(top, letters + KEY)[chain.root], WIDTH)
        if found is None or (KEY in found[0]) == (KEY in found[1]):
            raise LeftAlone(_AXES)
        keys = int(KEY in found[1])
        # Heads that share their keys are the queries' own axis too.
        own = [letter for letter in letters if letter not in found[keys]]
        if not own:
            raise LeftAlone("it has one query for each head, so there are no scores to save")
        # The kernel works on blocks of queries, so the longest axis is theirs.
        size_of = dict(zip(found[1 - keys], node.inputs[1 - keys].shape_hint or ()))
        query = max(own, key=lambda letter: (size_of.get(letter, 0), found[1 - keys].index(letter)))
        self.batch = letters.replace(query, "")
        self._set_operand("q", MatmulInput(node, 1 - keys, found[1 - keys].replace(query, QUERY)))
        self._set_operand("k", MatmulInput(node, keys, found[keys]))
        self._add_chain(chain, top, letters.replace(query, QUERY) + KEY)
        self._set_phase(spec.SCORES, chain.ops)
        self.inner[self.softmax.outputs[0]] = self.inner[top]

    def _uses(self, tensor: Tensor) -> list[tuple[Node, int]]:
        return [use for use in tensor.uses if use[0] in self._live]

    def _nearby_matmul_uses(self) -> list[tuple[Node, int]]:
        def onward(tensor: Tensor) -> list[Tensor]:
            return [user.outputs[0] for user, _ in self._uses(tensor) if user.op in chains.OPS]

        nearby = reachable(self.softmax.outputs, onward, _NEARBY)
        return [use for tensor in nearby for use in self._uses(tensor) if is_matmul(use[0])]

    def _add_end(self, node: Node, index: int) -> None:
        """Adds a matmul of the probabilities, or of the scores' gradient. Any other is a second consumer."""
        top = node.inputs[index]
        chain = self._trace(top, self._is_centred)
        is_gradient = chain is not None
        chain = chain or self._probabilities(top)
        if chain is None:
            return
        if is_gradient:
            self._add_gradient(chain)
        else:
            self._add_chain(chain, chain.root, self.inner[chain.root])
            self._set_phase(spec.PROBABILITIES, chain.ops)
        found = _name_axes(node, index, self.inner[top], WIDTH if is_gradient else VALUE_WIDTH)
        if found is None:
            raise LeftAlone(_AXES)
        roles = (("k", "dq"), ("q", "dk")) if is_gradient else (("v", "out"), ("dy", "dv"))
        operand, result = roles[KEY in found[_RESULT]]
        self._set_operand(operand, MatmulInput(node, 1 - index, found[1 - index]))
        if result in self.results:
            raise LeftAlone(_GRADIENT if result != "out" else "two products read its probabilities")
        self.results[result] = node, found[_RESULT]
        self._ends.add((node, index))

    def _probabilities(self, top: Tensor) -> Chain | None:
        return self._trace(top, lambda tensor: tensor.node is self.softmax)

    def _is_centred(self, tensor: Tensor) -> bool:
        """Whether it is `g - sum(g * probabilities)`, with the sum over the last axis."""
        match = _CENTRING.match(tensor.node)
        if match and constants.numbers_of(match.axes) in ((-1,), (len(match.g.shape or ()) - 1,)):
            chain = self._probabilities(match.weights)
            if chain and not chain.ops and chain.order[chain.root] == chain.order[match.weights]:
                self._centred[tensor] = match.terms.outputs[0], chain
        return tensor in self._centred

    def _add_gradient(self, chain: Chain) -> None:
        names = self.inner[self.softmax.outputs[0]]
        (terms, weights), (gradient, total) = self._centred[chain.root], chain.root.node.inputs
        self.inner.update({terms: names, total: ""})
        self._add_chain(weights, weights.root, names)
        self._add_chain(chain, chain.root, names)
        # Grappler may have moved other factors onto the probabilities.
        ops, factors = [], 0
        for op in chain.ops:
            factor = self._probabilities(op.operand) if op.operand and op.kind == "mul" else None
            if factor and op.operand:
                self._add_chain(factor, factor.root, names)
                factors += 1 if self.inner[op.operand] == self.inner[op.result] else 2
            ops += factor.ops if factor else [op]
        source = self._trace(gradient, lambda tensor: is_matmul(tensor.node))
        if factors != 1 or source is None or not all(map(is_factor, ops)):
            raise LeftAlone(_GRADIENT)
        self._set_phase(spec.SCORE_GRADIENT, ops)
        self._add_chain(source, gradient, names)
        self._set_phase(spec.PROBABILITY_GRADIENT, source.ops)
        found = _name_axes(source.root.node, _RESULT, self.inner[source.root], VALUE_WIDTH)
        if found is None:
            raise LeftAlone(_GRADIENT)
        for index in (0, 1):
            self._set_operand(
                "v" if KEY in found[index] else "dy", MatmulInput(source.root.node, index, found[index])
            )

    def _add_views(self) -> None:
        """Adds the transposed matrices that are left over only for their shapes."""
        tensors = list(self.inner)
        for tensor in tensors:
            for user in (user for user, _ in tensor.uses if user.op in ("Transpose", "Identity")):
                view = user.outputs[0]
                chain = None if view in self.inner else self._trace(view, self.inner.__contains__)
                if chain and self.inner[tensor]:
                    self._add_chain(chain, tensor, self.inner[tensor])
                    tensors.append(view)

    def _check_consumers(self) -> None:
        self._add_views()
        nodes = {tensor.node for tensor in self.inner}
        escaping = []
        for tensor, names in self.inner.items():
            for user, index in self._uses(tensor):
                if user.op in opinfo.IGNORE_VALUES and names:
                    self.measures.append((user, index))
                elif user not in nodes and (user, index) not in self._ends:
                    escaping.append(tensor)
        if escaping and all(any(map(self._centred.__contains__, _upstream(t))) for t in escaping):
            raise LeftAlone("its bias or its scale needs a gradient")
        is_pinned = nodes & (self._graph.fed | self._graph.fetched)
        is_operand = any(op.operand in self.inner for ops in self.phases.values() for op in ops)
        if escaping or is_pinned or is_operand or not self._same_shape <= self.inner.keys():
            raise LeftAlone("something else reads its scores or probabilities")
        for role, (node, names) in self.results.items():
            self._check_result(role, node, names)

    def _check_result(self, role: str, node: Node, names: str) -> None:
        """Checks the axes of one of the fused op's results."""
        operand = self.operands.get(spec.RESULTS[role]) if role != "out" else None
        wanted = operand.axes if operand else self.batch + spec.MATRICES["dy"]
        if not set(wanted) <= set(names) <= set(self.batch + wanted):
            raise LeftAlone(_AXES)
        size_of = dict(zip(operand.axes, operand.tensor.shape or ())) if operand else {}
        grown = (size_of.get(name, 1) == 1 != size for name, size in zip(names, node.outputs[0].shape or ()))
        # The fused gradient of a broadcast operand comes summed, so the graph must sum it anyway.
        if operand and any(grown) and {user.op for user, _ in self._uses(node.outputs[0])} != {"Sum"}:
            raise LeftAlone(_GRADIENT)

    def nodes(self) -> Iterator[Node]:
        yield from (tensor.node for tensor in self.inner)
        yield from (node for node, _ in self.results.values())


def is_matmul(node: Node) -> bool:
    return opinfo.info(node.op).kind is opinfo.Kind.MATMUL and len(node.data()) == 2


def _name_axes(node: Node, place: int, names: str, other: str) -> list[str] | None:
    """The axes of a matmul's operands and result, given the `names` at one place.

    None unless it has exactly one more axis, which gets the name `other`.
    """
    written = matmul.equation(node)
    equation = written and written.expanded([len(tensor.shape or ()) for tensor in node.inputs])
    if equation is None:
        return None
    terms = (*equation.operands, equation.result)
    labels, name_of = "".join(terms), dict(zip(terms[place], names))
    # No diagonal, and no axis that only one operand sums over.
    is_plain = all(len(set(term)) == len(term) for term in terms) and 1 not in map(labels.count, labels)
    if not is_plain or len(terms[place]) != len(names) or len(set(labels) - set(name_of)) != 1:
        return None
    return ["".join(name_of.get(label, other) for label in term) for term in terms]


def is_factor(op: ChainOp) -> bool:
    return op.kind in ("mul", "div") or (op.kind in spec.SELECTIONS and op.constant == 0)


def _upstream(top: Tensor) -> Iterator[Tensor]:
    """The nearest tensors that `top` is computed from, up to the matrix ops."""
    stops = opinfo.ALLOW | opinfo.IGNORE_VALUES
    return reachable([top], lambda tensor: () if tensor.node.op in stops else tensor.node.inputs, _NEARBY)


def looks_like_attention(softmax: Node) -> bool:
    """Whether matmuls are close before and after it, so that a user would want to know why it stays."""

    def reaches_matmul(neighbours: Callable[[Node], Iterable[Node]]) -> bool:
        def step(node: Node) -> Iterable[Node]:
            return (
                ()
                if node.op in opinfo.ALLOW
                else (n for n in neighbours(node) if not naming.gradient_scope(n.name))
            )

        return any(map(is_matmul, reachable([softmax], step, _NEARBY // 8)))

    is_after_matmul = reaches_matmul(lambda node: (tensor.node for tensor in node.data()))
    return is_after_matmul and reaches_matmul(lambda node: filter(Node.data, consumers(node)))
