"""What the prompts of a trace share, as one radix tree.

A prompt is a path of a few segments, however many tokens it has, so a simulation costs the same for any
length and block size. The finished tree holds only lengths: no text, token or hash.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvserve.core.units import ceil_div

BYTES_PER_TOKEN = 4
"""For a text whose tokens nobody counted."""


class Segment:
    """Tokens that a prompt has all of, or none of."""

    __slots__ = ("end", "start")

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end


class Request(NamedTuple):
    prompt: int
    output: int
    path: tuple[Segment, ...] = ()
    """Empty where the traffic tells only lengths."""

    @property
    def total(self) -> int:
        return self.prompt + self.output

    def segment_at(self, length: int) -> Segment:
        """The one in which a prefix of this length ends."""
        return self.path[bisect_left(self.path, length, key=lambda segment: segment.end)]

    def shares_with(self, other: "Request") -> int:
        shared = 0
        for ours, theirs in zip(self.path, other.path, strict=False):
            if ours is not theirs:
                break
            shared = ours.end
        return shared


class Content(NamedTuple):
    """One prompt: hashes of blocks, token ids, or the bytes of a text."""

    items: Sequence[int]
    length: int
    """In tokens, or in bytes for a text."""
    step: int = 1
    """How much of that length one item stands for."""


class Node:
    __slots__ = ("children", "end", "items", "parent", "segment")

    def __init__(self, parent: "Node | None", end: int, items: Sequence[int]) -> None:
        self.parent, self.end = parent, end
        self.items = items
        """From the item that holds the parent's end."""
        self.children: dict[int, Node] = {}
        self.segment: Segment | None = None


class Tree:
    """Add every prompt first, and then make the requests: a later prompt may split an earlier one's path."""

    def __init__(self) -> None:
        self._roots: dict[tuple[type, int], Node] = {}

    def add(self, content: Content) -> Node:
        items, length, step = content
        node = self._roots.setdefault((type(items), step), Node(None, 0, ()))
        while node.end < length:
            first = node.end // step
            child = node.children.get(items[first])
            if child is None:
                child = node.children[items[first]] = Node(node, length, items[first:])
            else:
                end = min(length, child.end)
                same = _equal_start(items[first : ceil_div(end, step)], child.items)
                end = min(end, (first + same) * step)
                if end < child.end:
                    upper = node.children[items[first]] = Node(node, end, child.items[:same])
                    child.parent, child.items = upper, child.items[end // step - first :]
                    upper.children[child.items[0]] = child
                    child = upper
            node = child
        return node

    @staticmethod
    def request(tip: Node, tokens: int, output: int) -> Request:
        """The first prompt to pass a node sets its tokens, in proportion where the tree counts bytes."""
        path, start, offset = [], 0, 0
        for node in reversed(list(_up_from(tip))):
            if node.segment is None:
                share = (tokens - start) * (node.end - offset) // (tip.end - offset)
                node.segment = Segment(start, start + max(1, share))
            path.append(node.segment)
            start, offset = node.segment.end, node.end
        return Request(start, output, tuple(path))


def _up_from(node: Node) -> Iterator[Node]:
    while node.parent:
        yield node
        node = node.parent


def _equal_start(ours: Sequence[int], theirs: Sequence[int]) -> int:
    most = min(len(ours), len(theirs))
    if ours[:most] == theirs[:most]:
        return most
    return bisect_left(range(most), True, key=lambda last: ours[: last + 1] != theirs[: last + 1])
