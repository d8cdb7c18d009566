import tensorflow as tf

from castwise.graph_rewrite.graph import walk
from castwise.graph_rewrite.graph.view import Graph, copy
from support import v1


def graph_of(**nodes):
    """Each node is its op and its inputs, as one string."""
    words = {name: text.split() for name, text in nodes.items()}
    return Graph([v1.NodeDef(name=name, op=op, input=inputs) for name, (op, *inputs) in words.items()], {})


def test_reachable_goes_breadth_first_and_yields_each_item_once():
    step = {1: [2, 3], 2: [4, 1], 3: [4], 4: []}.get
    assert list(walk.reachable([1], step)) == [1, 2, 3, 4]
    assert list(walk.reachable([1], step, limit=2)) == [1, 2]
    assert list(walk.reachable([1], step, seen={2})) == [1, 3, 4]


def test_skip_stops_at_the_first_other_op():
    graph = graph_of(x="Placeholder", a="Relu x", b="Identity a", c="Identity b")
    assert walk.skip(graph.tensor("c"), {"Identity"}).name == "a"


def test_bits_go_round_a_loop_in_both_directions():
    graph = graph_of(
        x="Placeholder", w="Placeholder", merge="Merge x again", y="Neg merge ^w", again="NextIteration y"
    )
    x, w, merge, y, again = graph.by_name.values()
    assert walk.propagate(graph, {w: 1}) == {x: 0, w: 1, merge: 1, y: 1, again: 1}
    assert walk.propagate(graph, {merge: 1}, backwards=True) == {x: 1, w: 1, merge: 1, y: 1, again: 1}
    assert walk.propagate(graph, {y: 1}, backwards=True, cut={merge}) == {
        x: 0,
        w: 1,
        merge: 1,
        y: 1,
        again: 0,
    }


def test_a_later_view_sees_a_changed_node_and_leaves_the_earlier_one_alone():
    before = graph_of(x="Placeholder", w="Placeholder", y="Neg x")
    changed = copy(before.protos[-1])
    changed.input[0], changed.attr["T"].type = "w", tf.float16.as_datatype_enum
    after = before.with_nodes([*before.protos[:-1], changed])
    assert after.tensor("y").slot.dtype == tf.float16.as_datatype_enum
    assert [len(graph.tensor(name).uses) for graph in (before, after) for name in "xw"] == [1, 0, 0, 1]
