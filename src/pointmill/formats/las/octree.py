"""Finding the nodes of an octree that some area needs, as COPC 1.0 and EPT 1.1 lay it out."""

import struct
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, TypeVar

import numpy as np

from pointmill.formats.las.records import Wanted
from pointmill.formats.protocol import AT_ONCE, CHUNK_POINTS, DamageError
from pointmill.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")
Key = tuple[int, int, int, int]  # the level, then x, y and z

COPC_INFO = b"copc", 1
INFO = struct.Struct("<5d2Q2d88x")  # the centre, half a side, a spacing, the first page, the times
ENTRY = struct.Struct("<4iQ2i")  # the key, then the offset, bytes and points of its chunk

_SLACK = 0.01  # of a node's side, by which rounding may have put its points outside it
_LONGEST_SPAN, _LONGEST_PAGE, _DEEPEST = 2**22, 2**28, 40


class Node(NamedTuple):
    points: int  # -1 if a page of the hierarchy has it and its descendants
    key: Key
    start: int = 0
    size: int = 0


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Map, in order, with several requests under way."""
    with (
        ThreadPoolExecutor(2 * AT_ONCE, "pointmill-fetch") as pool,
        closing(map_ahead(pool, work, items, 2 * AT_ONCE)) as results,
    ):
        yield from results


def nodes_within(
    root: Node, read_page: Callable[[Node], Sequence[Node]], cube: np.ndarray, wanted: Wanted | None
) -> list[Node]:
    """The nodes with points that are wanted. No other page is read."""
    pages, found, seen = [root], dict[Key, Node](), {root}
    while pages:
        nodes = [node for page in in_parallel(read_page, pages) for node in page]
        keys = np.reshape([node.key for node in nodes], (-1, 4))
        if not ((keys[:, 0] >= 0) & (keys[:, 0] <= _DEEPEST)).all():
            raise DamageError("its index of nodes is damaged")
        ends = (keys[:, None, 1:3] + [[-_SLACK], [1 + _SLACK]]) / 2.0 ** keys[:, :1, None]
        boxes = cube[0, :2] + ends * (cube[1, :2] - cube[0, :2])
        nodes = (
            [node for node, ok in zip(nodes, wanted(boxes), strict=True) if ok] if wanted else nodes
        )
        found |= {node.key: node for node in nodes if node.points > 0}
        if not seen.isdisjoint(pages := [node for node in nodes if node.points < 0]):
            raise DamageError("its index of nodes runs in a circle")
        seen.update(pages)
    return list(found.values())


def copc_nodes(
    info: bytes,
    read_span: Callable[[int, int], bytes],
    wanted: Wanted,
    chunks: Sequence[tuple[int, int]],
) -> list[Node]:
    """The wanted nodes of a COPC file, in its own order. `chunks` is its table of those."""
    *centre, half, _, start, size, _, _ = INFO.unpack_from(info)

    def read_page(page: Node) -> list[Node]:
        if not 0 <= page.size <= _LONGEST_PAGE:
            raise DamageError("its index of nodes is damaged")
        rows = ENTRY.iter_unpack(
            read_span(page.start, page.start + page.size) if page.size else b""
        )
        return [Node(points, (d, x, y, z), at, size) for d, x, y, z, at, size, points in rows]

    cube = np.array(centre) + np.array([[-half], [half]])
    nodes = nodes_within(Node(-1, (0, 0, 0, 0), start, size), read_page, cube, wanted)
    if not {(node.points, node.size) for node in nodes} <= {*chunks}:
        raise DamageError("its index of nodes does not match its points")
    return sorted(nodes, key=lambda node: node.start)


def fetched(
    nodes: Sequence[Node], read_span: Callable[[int, int], bytes]
) -> Generator[tuple[list[tuple[int, int]], bytes], None, None]:
    """The chunks of nodes, some at a time, as their table and their bytes."""

    def read(run: list[Node]) -> tuple[list[Node], bytes]:
        return run, read_span(run[0].start, run[-1].start + run[-1].size)

    table, pieces = list[tuple[int, int]](), list[bytes]()
    with closing(in_parallel(read, _runs(nodes))) as results:
        for run, content in results:
            table += [(node.points, node.size) for node in run]
            pieces.append(content)
            if sum(points for points, _ in table) >= CHUNK_POINTS or run[-1] is nodes[-1]:
                yield table, b"".join(pieces)
                table, pieces = [], []


def _runs(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Nodes that follow on each other in the file, which one request brings."""
    run: list[Node] = []
    for node in nodes:
        if run and (
            node.start != run[-1].start + run[-1].size or node.start - run[0].start > _LONGEST_SPAN
        ):
            yield run
            run = []
        run.append(node)
    yield from [run] if run else []


def nodes_of(page: Mapping[str, int]) -> list[Node]:
    """Those of a page of EPT's hierarchy."""
    keys = (map(int, name.split("-")) for name in page)
    return [Node(int(n), (d, x, y, z)) for (d, x, y, z), n in zip(keys, page.values(), strict=True)]
