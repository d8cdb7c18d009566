"""Runs the analyses on a graph."""

from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.analysis.shapes.inputs import Inputs
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Graph


def analysed(tensor, feeds=()):
    """The view of the tensor's graph, with the tensor fetched, and its ranges."""
    graph_def = tensor.graph.as_graph_def()
    program = Program(graph_def.library.function, Inputs())
    graph = Graph(graph_def.node, program.signatures, [feed.name for feed in feeds], [tensor.name])
    return graph, program.ranges[program.analyse(Body(graph, program.signatures))]


def analysed_graph(nodes, argument_shapes):
    """The view of a function's nodes, with their sizes."""
    return Program((), Inputs()).analyse(Body(Graph(nodes, {}), {}, argument_shapes=argument_shapes)).graph
