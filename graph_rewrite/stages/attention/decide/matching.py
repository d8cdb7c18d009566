"""Finds the attention around a Softmax, with its gradient, and proves that nothing else reads it."""

from __future__ import annotations

import string
from typing import Callable, Container, Iterable, Iterator, NamedTuple

from castwise.graph_rewrite.graph import constants, opinfo
from castwise.graph_rewrite.graph.marks import GRADIENT
from castwise.graph_rewrite.graph.transposes import untransposed
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.stages.attention import edits
from castwise.graph_rewrite.stages.attention.edits import KEY, QUERY, VALUE_WIDTH, WIDTH

from . import axes, chains
from .axes import RESULT, is_product
from .chains import Chain, Link

_NEARBY = 200
_BETWEEN = "an op between its products and its softmax is neither a scale nor a mask"
_AXES = "its softmax is not over the keys, or its axes are not those of attention"
_GRADIENT = "its gradient is not the usual one"


class LeftAlone(Exception):
    """Says why."""


class Operand(NamedTuple):
    product: Node
    place: int
    axes: str

    @property
    def tensor(self) -> Tensor:
        return self.product.inputs[self.place]


class Match:
    """Raises `LeftAlone` if there is none. Only the `live` nodes count as readers."""

    def __init__(self, softmax: Node, graph: Graph, live: Container[Node]) -> None:
        self.softmax = softmax
        self.batch = ""
        self.operands: dict[str, Operand] = {}
        self.results: dict[str, tuple[Node, str]] = {}
        self.links: dict[int, list[Link]] = {}
        # Every tensor that would no longer be computed, with its axes.
        self.inner: dict[Tensor, str] = {}
        self.measures: list[tuple[Node, int]] = []
        self._graph, self._live = graph, live
        self._like: list[Tensor] = []
        self._ends: set[tuple[Node, int]] = set()
        self._centred: dict[Tensor, tuple[Tensor, Chain]] = {}

        self._find_scores()
        for product, index in self._nearby_products():
            self._add_end(product, index)
        if not self.results:
            raise LeftAlone(_BETWEEN)
        # After a softmax over the queries, the result and the values' gradient look like each other.
        out = self.results.get("out")
        if out is None or (GRADIENT.match(out[0].name) and not GRADIENT.match(softmax.name)):
            raise LeftAlone(_AXES)
        self._check_readers()

    def _trace(self, top: Tensor, is_root: Callable[[Tensor], bool]) -> Chain | None:
        return chains.trace(top, is_root, self._graph.fed)

    def _take(self, chain: Chain, known: Tensor, names: str) -> None:
        # A jacobian's gradients have one more axis than the probabilities.
        if len(chain.order[known] or ()) != len(names):
            raise LeftAlone(_GRADIENT)
        self.inner.update(chain.axes(known, names))
        self._like += chain.like

    def _set_links(self, phase: int, links: list[Link]) -> None:
        if self.links.setdefault(phase, links) != links:
            raise LeftAlone(_GRADIENT)

    def _set_operand(self, role: str, operand: Operand) -> None:
        first = self.operands.setdefault(role, operand)
        if set(operand.axes) - set(self.batch) != set(edits.MATRICES[role]):
            raise LeftAlone(_AXES)
        # Grappler folds a Transpose into some products and not others.
        is_fed = self._graph.fed.__contains__
        if len({untransposed(each.tensor, each.axes, is_fed) for each in (first, operand)}) > 1:
            raise LeftAlone(_GRADIENT)

    def _find_scores(self) -> None:
        top = self.softmax.inputs[0]
        chain = self._trace(top, lambda tensor: is_product(tensor.node))
        if chain is None:
            raise LeftAlone(_BETWEEN if top.shape else "the rank of its scores is unknown")
        product, letters = chain.root.node, string.ascii_lowercase[: len(chain.order[top] or ()) - 1]
        found = axes.named(product, RESULT, chain.axes(top, letters + KEY)[chain.root], WIDTH)
        if found is None or (KEY in found[0]) == (KEY in found[1]):
            raise LeftAlone(_AXES)
        keys = int(KEY in found[1])
        # Heads that share their keys are the queries' own axis too.
        own = [letter for letter in letters if letter not in found[keys]]
        if not own:
            raise LeftAlone("it has one query for each head, so there are no scores to save")
        # The kernel works on blocks of queries, so the longest axis is theirs.
        size_of = dict(zip(found[1 - keys], product.inputs[1 - keys].shape_hint or ()))
        query = max(own, key=lambda letter: (size_of.get(letter, 0), found[1 - keys].index(letter)))
        self.batch = letters.replace(query, "")
        self._set_operand("q", Operand(product, 1 - keys, found[1 - keys].replace(query, QUERY)))
        self._set_operand("k", Operand(product, keys, found[keys]))
        self._take(chain, top, letters.replace(query, QUERY) + KEY)
        self._set_links(edits.SCORES, chain.links)
        self.inner[self.softmax.outputs[0]] = self.inner[top]

    def _nearby_products(self) -> list[tuple[Node, int]]:
        products, nodes = [], [self.softmax]
        for node in nodes:
            for user, index in (use for use in node.outputs[0].uses if use[0] in self._live):
                if is_product(user):
                    products.append((user, index))
                elif user.op in chains.OPS and user not in nodes and len(nodes) < _NEARBY:
                    nodes.append(user)
        return products

    def _add_end(self, product: Node, index: int) -> None:
        """Takes a product of the probabilities, or of the scores' gradient. Any other is a second reader."""
        top = product.inputs[index]
        chain = self._trace(top, self._is_centred)
        is_gradient = chain is not None
        chain = chain or self._probabilities(top)
        if chain is None:
            return
        if is_gradient:
            self._add_gradient(chain)
        else:
            if any(link.side and _is_random(link.side) for link in chain.links):
                raise LeftAlone("its dropout is active")
            self._take(chain, chain.root, self.inner[chain.root])
            self._set_links(edits.PROBABILITIES, chain.links)
        found = axes.named(product, index, self.inner[top], WIDTH if is_gradient else VALUE_WIDTH)
        if found is None:
            raise LeftAlone(_AXES)
        roles = (("k", "dq"), ("q", "dk")) if is_gradient else (("v", "out"), ("dy", "dv"))
        operand, result = roles[KEY in found[RESULT]]
        self._set_operand(operand, Operand(product, 1 - index, found[1 - index]))
        if result in self.results:
            raise LeftAlone(_GRADIENT if result != "out" else "two products read its probabilities")
        self.results[result] = product, found[RESULT]
        self._ends.add((product, index))

    def _probabilities(self, top: Tensor) -> Chain | None:
        return self._trace(top, lambda tensor: tensor.node is self.softmax)

    def _is_centred(self, tensor: Tensor) -> bool:
        """Whether it is `g - sum(g * probabilities)`."""
        if tensor.node.op != "Sub" or tensor.node.inputs[1].node.op != "Sum":
            return False
        gradient, total = tensor.node.inputs
        terms, summed = total.node.inputs
        rank = len(gradient.shape or ())
        if constants.numbers_of(summed) not in ((-1,), (rank - 1,)) or not total.node.attr("keep_dims").b:
            return False
        for one, other in (terms.node.inputs, terms.node.inputs[::-1]) if terms.node.op == "Mul" else ():
            chain = self._probabilities(other) if one is gradient else None
            if chain and not chain.links and chain.order[chain.root] == chain.order[other]:
                self._centred[tensor] = terms, chain
        return tensor in self._centred

    def _add_gradient(self, chain: Chain) -> None:
        names = self.inner[self.softmax.outputs[0]]
        (terms, weights), (gradient, total) = self._centred[chain.root], chain.root.node.inputs
        self.inner.update({terms: names, total: ""})
        self._take(weights, weights.root, names)
        self._take(chain, chain.root, names)
        # Grappler may have moved other factors onto the probabilities.
        links, factors = [], 0
        for link in chain.links:
            factor = self._probabilities(link.side) if link.side and link.op == "mul" else None
            if factor and link.side:
                self._take(factor, factor.root, names)
                factors += 1 if self.inner[link.side] == self.inner[link.at] else 2
            links += factor.links if factor else [link]
        source = self._trace(gradient, lambda tensor: is_product(tensor.node))
        if factors != 1 or source is None or not all(map(is_factor, links)):
            raise LeftAlone(_GRADIENT)
        self._set_links(edits.SCORE_GRADIENT, links)
        self._take(source, gradient, names)
        self._set_links(edits.PROBABILITY_GRADIENT, source.links)
        found = axes.named(source.root.node, RESULT, self.inner[source.root], VALUE_WIDTH)
        if found is None:
            raise LeftAlone(_GRADIENT)
        for index in (0, 1):
            self._set_operand(
                "v" if KEY in found[index] else "dy", Operand(source.root.node, index, found[index])
            )

    def _add_views(self) -> None:
        """A transposed matrix may be left over only to be measured."""
        tensors = list(self.inner)
        for tensor in tensors:
            for user in (user for user, _ in tensor.uses if user.op in ("Transpose", "Identity")):
                view = user.outputs[0]
                chain = None if view in self.inner else self._trace(view, self.inner.__contains__)
                if chain and self.inner[tensor]:
                    self._take(chain, tensor, self.inner[tensor])
                    tensors.append(view)

    def _check_readers(self) -> None:
        self._add_views()
        nodes = {tensor.node for tensor in self.inner}
        pinned = nodes & (self._graph.fed | self._graph.fetched)
        readers = []
        for tensor, names in self.inner.items():
            for user, index in (use for use in tensor.uses if use[0] in self._live):
                if user.op in opinfo.IGNORE_VALUES and names:
                    self.measures.append((user, index))
                elif user not in nodes and (user, index) not in self._ends:
                    readers.append(tensor)
        sides = [link.side for links in self.links.values() for link in links]
        if (
            pinned
            or readers
            or not all(tensor in self.inner for tensor in self._like)
            or self.inner.keys() & sides
        ):
            is_gradient = readers and all(_upstream(t, lambda each: each in self._centred) for t in readers)
            raise LeftAlone(
                "its bias or its scale needs a gradient"
                if is_gradient
                else "something else reads its scores or probabilities"
            )
        for role, (product, names) in self.results.items():
            self._check_result(role, product, names)

    def _check_result(self, role: str, product: Node, names: str) -> None:
        """The fused gradient of a broadcast operand comes summed, so the graph must sum it anyway."""
        operand = self.operands.get(edits.RESULTS[role]) if role != "out" else None
        wanted = operand.axes if operand else self.batch + edits.MATRICES["dy"]
        if not set(wanted) <= set(names) <= set(self.batch + wanted):
            raise LeftAlone(_AXES)
        size_of = dict(zip(operand.axes, operand.tensor.shape or ())) if operand else {}
        grown = (
            size_of.get(name, 1) == 1 != size for name, size in zip(names, product.outputs[0].shape or ())
        )
        readers = {user.op for user, _ in product.outputs[0].uses if user in self._live}
        if operand and any(grown) and readers != {"Sum"}:
            raise LeftAlone(_GRADIENT)

    def nodes(self) -> Iterator[Node]:
        yield from (tensor.node for tensor in self.inner)
        yield from (product for product, _ in self.results.values())


def is_factor(link: Link) -> bool:
    return link.op in ("mul", "div") or (link.op in edits.SELECTIONS and link.constant == 0)


def _is_random(side: Tensor) -> bool:
    return _upstream(side, lambda tensor: opinfo.info(tensor.node.op).random)


def _upstream(top: Tensor, is_wanted: Callable[[Tensor], bool]) -> bool:
    """Searches the few tensors that it is made from, up to the matrix ops."""
    tensors = [top]
    for tensor in tensors:
        if tensor.node.op not in opinfo.ALLOW | opinfo.IGNORE_VALUES and len(tensors) < _NEARBY:
            tensors += [each for each in tensor.node.inputs if each not in tensors]
    return any(map(is_wanted, tensors))


def looks_like_attention(softmax: Node) -> bool:
    """Whether products are close on both sides, so that a user would want to know why it stays."""

    def reaches_product(step: Callable[[Node], Iterable[Node]]) -> bool:
        nodes = [softmax]
        for node in nodes:
            if node.op not in opinfo.ALLOW and len(nodes) < _NEARBY // 8:
                nodes += [each for each in step(node) if each not in nodes and not GRADIENT.match(each.name)]
        return any(map(is_product, nodes))

    def readers(node: Node) -> Iterator[Node]:
        return (user for tensor in node.outputs for user, _ in tensor.uses if user.data())

    return reaches_product(lambda node: (t.node for t in node.data())) and reaches_product(readers)
