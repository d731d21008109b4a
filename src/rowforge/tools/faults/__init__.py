"""Finds where a compiler goes wrong on a graph, and shrinks the graph to that place."""
