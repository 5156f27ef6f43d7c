"""Layered layout of a directed graph, in columns from left to right."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

NODE_WIDTH, NODE_HEIGHT, COLUMN_PITCH, ROW_PITCH, MARGIN = 164, 44, 232, 60, 28
BACK_EDGE_SPACING = 12  # the vertical space for each long back edge


@dataclass(eq=False)
class Node:
    kind: str  # "api-key", "capability", "topic", or "dummy" (reserves space for edges that cross its column)
    name: str
    url: str = ""
    caption: str = ""
    severity: str = ""
    x: int = 0
    y: int = 0
    successors: list["Node"] = field(default_factory=list)


DummyNodes = defaultdict[tuple[Node, Node], list[Node]]  # the dummy nodes that each link passes through


class Link(NamedTuple):
    """A connection between two nodes, before layout."""

    start: Node
    end: Node
    css_class: str
    width: float
    tooltip: str


class Edge(NamedTuple):
    """A `Link` after layout, as an SVG path."""

    path: str
    css_class: str
    width: str
    tooltip: str


class GraphLayout(NamedTuple):
    nodes: list[Node]
    edges: list[Edge]
    width: int
    height: int
    node_width: int = NODE_WIDTH
    node_height: int = NODE_HEIGHT


def lay_out_graph(nodes: list[Node], links: list[Link]) -> GraphLayout:
    """Set the coordinates of `nodes` in place, and route `links` between them."""
    for link in links:
        link.start.successors.append(link.end)
    columns, dummy_nodes = _assign_columns(nodes)
    row_count = max(map(len, columns), default=0)
    for column_index, column in enumerate(columns):
        for row_index, node in enumerate(column):
            node.x = MARGIN + COLUMN_PITCH * column_index
            node.y = MARGIN + ROW_PITCH * row_index + ROW_PITCH * (row_count - len(column)) // 2
    bottom_y, edges = MARGIN + ROW_PITCH * (row_count - 1) + NODE_HEIGHT, []
    for start, end, css_class, width, tooltip in links:
        if start.x - end.x > COLUMN_PITCH:
            bottom_y += BACK_EDGE_SPACING
            path = _build_back_edge_path(start, end, bottom_y)
        else:
            path = _build_edge_path(start, dummy_nodes[start, end], end)
        edges.append(Edge(path, css_class, f"{width:.1f}", tooltip))
    size = 2 * MARGIN + COLUMN_PITCH * (len(columns) - 1) + NODE_WIDTH, bottom_y + MARGIN
    return GraphLayout(nodes, edges, *size)


def _assign_columns(nodes: list[Node]) -> tuple[list[list[Node]], DummyNodes]:
    """Place each node to the right of all its predecessors, ignoring one back edge per cycle."""
    nodes_with_predecessor = {successor for node in nodes for successor in node.successors}
    postorder: dict[Node, None] = {}
    visited: set[Node] = set()

    def visit_node(node: Node) -> None:
        if node not in visited:
            visited.add(node)
            for successor in node.successors:
                visit_node(successor)
            postorder[node] = None

    for node in sorted(nodes, key=lambda node: node in nodes_with_predecessor):
        visit_node(node)
    depth: dict[Node, int] = {}
    predecessors: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in reversed(postorder):
        depth[node] = max((depth[predecessor] + 1 for predecessor in predecessors[node]), default=0)
        for successor in node.successors:
            if successor not in depth:
                predecessors[successor].append(node)

    dummy_nodes: DummyNodes = defaultdict(list)
    dummy_by_target: dict[tuple[Node, int], Node] = {}
    for end in nodes:
        for index, start in enumerate(predecessors[end]):
            for level in range(depth[start] + 1, depth[end]):
                dummy = dummy_by_target.setdefault((end, level), Node("dummy", ""))
                depth[dummy] = level
                predecessors[dummy].append(predecessors[end][index])
                predecessors[end][index] = dummy
                dummy_nodes[start, end].append(dummy)

    columns: list[list[Node]] = []
    row_offset: dict[Node, float] = {}
    for level in range(max(depth.values(), default=-1) + 1):  # order by mean predecessor row, to reduce crossings
        column = [node for node in (*nodes, *dummy_by_target.values()) if depth[node] == level]
        column.sort(key=lambda node: fmean([row_offset[predecessor] for predecessor in predecessors[node]] or [0]))
        row_offset |= {node: index - len(column) / 2 for index, node in enumerate(column)}
        columns.append(column)
    return columns, dummy_nodes


def _build_edge_path(start: Node, dummy_nodes: list[Node], end: Node) -> str:
    if end.x <= start.x:  # a short back edge curves underneath its nodes
        x1, y1 = start.x + NODE_WIDTH // 3, start.y + NODE_HEIGHT
        x2, y2 = end.x + NODE_WIDTH * 2 // 3, end.y + NODE_HEIGHT
        return f"M{x1} {y1}C{x1 - 20} {y1 + 24} {x2 + 20} {y2 + 24} {x2} {y2 + 1}"
    path, bend = f"M{start.x + NODE_WIDTH} {start.y + NODE_HEIGHT // 2}", (COLUMN_PITCH - NODE_WIDTH) // 2
    for source, target in pairwise([start, *dummy_nodes, end]):
        x1, y1, x2, y2 = source.x + NODE_WIDTH, source.y + NODE_HEIGHT // 2, target.x - 1, target.y + NODE_HEIGHT // 2
        path += f"H{x1}C{x1 + bend} {y1} {x2 - bend} {y2} {x2} {y2}"
    return path


def _build_back_edge_path(start: Node, end: Node, bottom_y: int) -> str:
    """Return the SVG path of a long back edge. It runs below the graph at `bottom_y`, so that it crosses no node."""
    right_x, left_x = start.x + NODE_WIDTH + 10, end.x - 14
    descent_path = f"M{start.x + NODE_WIDTH} {start.y + NODE_HEIGHT - 14}H{right_x}q8 0 8 8V{bottom_y - 8}q0 8 -8 8"
    return f"{descent_path}H{left_x}q-8 0 -8 -8V{end.y + NODE_HEIGHT - 6}q0 -8 8 -8H{end.x - 1}"
