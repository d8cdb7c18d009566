"""Names the axes of matrix products, so that MatMul, BatchMatMul and Einsum read alike."""

from __future__ import annotations

import string
from typing import Mapping

from castwise.graph_rewrite.graph import matmul
from castwise.graph_rewrite.graph.view import Node

PRODUCTS = frozenset(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"))
# The place of a product's result, after those of its operands.
RESULT = 2


def is_product(node: Node) -> bool:
    return node.op in PRODUCTS and len(node.data()) == 2


def terms(product: Node) -> list[str] | None:
    """Its operands and its result as an Einsum writes them, with a digit for each axis of an ellipsis."""
    ranks = [len(tensor.shape or ()) for tensor in product.inputs]
    if product.op == "Einsum":
        written = product.attr("equation").s.decode().replace("->", ",").split(",")
    else:
        left, right = matmul.transposes(product)
        written = ["...ji" if left else "...ij", "...kj" if right else "...jk", "...ik"]
    unnamed = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, written)]
    if len(written) != 3 or not 0 <= min(unnamed) <= max(unnamed) <= len(string.digits):
        return None
    counts = (*unnamed, max(unnamed))
    found = [term.replace("...", string.digits[:count][::-1]) for term, count in zip(written, counts)]
    # No diagonal, and no axis that only one operand sums over.
    is_plain = all(len(set(term)) == len(term) for term in found)
    return found if is_plain and all("".join(found).count(label) > 1 for label in "".join(found)) else None


def named(product: Node, place: int, names: str, other: str) -> list[str] | None:
    """The axes at all three places, given the `names` at one. Exactly one more axis must exist: `other`."""
    found = terms(product)
    if found is None or len(found[place]) != len(names):
        return None
    name_of: Mapping[str, str] = dict(zip(found[place], names))
    if len(set("".join(found)) - set(name_of)) != 1:
        return None
    return ["".join(name_of.get(label, other) for label in term) for term in found]
