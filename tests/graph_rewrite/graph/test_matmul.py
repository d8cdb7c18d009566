import pytest

from castwise.graph_rewrite.graph import matmul
from castwise.graph_rewrite.graph.view import Node
from support import v1


def einsum(equation):
    return Node(v1.NodeDef(op="Einsum", attr={"equation": v1.AttrValue(s=equation.encode())}), {})


def test_a_matmul_reads_as_an_equation():
    node = Node(v1.NodeDef(op="BatchMatMulV2", attr={"adj_y": v1.AttrValue(b=True)}), {})
    equation = matmul.equation(node)
    assert equation.contracted() == {"j"}
    assert equation.expanded([4, 3]) == (("10ij", "0kj"), "10ik")
    assert equation.expanded([1, 2]) is None
    assert matmul.as_batch_matmul(node) == (False, True)
    assert matmul.equation(Node(v1.NodeDef(op="Mul"), {})) is None


@pytest.mark.parametrize(
    ("equation", "flips"),
    [
        ("...ab,bc->...ac", (False, False)),
        ("bji,bkj->bik", (True, True)),
        ("ab,bc->ca", None),
        ("aab,bc->aac", None),
        ("ab->a", None),
    ],
)
def test_only_a_plain_einsum_is_a_batch_matmul(equation, flips):
    assert matmul.as_batch_matmul(einsum(equation)) == flips
