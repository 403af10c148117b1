"""The hit rate of a least-recently-used cache at every size, from one pass over the trace."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from kvserve.tune.prefixes import Request, Segment

_GROUP = 512
"""Requests whose tokens are also kept as one sum, so that adding up all later ones stays quick."""


def best_hit_rate(requests: Sequence[Request]) -> float:
    """That of an endless cache, which computes each segment once."""
    segments = {segment for request in requests for segment in request.path}
    return 1 - sum(each.end - each.start for each in segments) / sum(each.prompt for each in requests)


class LruCurve:
    """A token is a hit if the cache also holds all that was used since: its stack distance.

    Engines free a prompt from its end, so a run of tokens turns into hits one by one as the cache grows.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        last_user: dict[Segment, int] = {}
        owned, groups = [0] * len(requests), [0] * (len(requests) // _GROUP + 1)
        starts, ends = [], []
        for now, request in enumerate(requests):
            runs: dict[int, int] = {}
            for segment in request.path:
                if (user := last_user.get(segment)) is not None:
                    runs[user] = runs.get(user, 0) + segment.end - segment.start
                last_user[segment] = now
            for user, tokens in runs.items():
                group = user // _GROUP + 1
                newer = sum(owned[user + 1 : group * _GROUP]) + sum(groups[group:])
                starts.append(newer)
                ends.append(newer + tokens)
            for user, tokens in (*runs.items(), (now, -request.total)):
                owned[user] -= tokens
                groups[user // _GROUP] -= tokens
        self._edges = [(edges, [0, *accumulate(edges)]) for edges in (sorted(starts), sorted(ends))]
        self._asked = sum(request.prompt for request in requests)

    def at(self, capacity: int) -> float:
        begun, finished = (
            (below := bisect_left(edges, capacity)) * capacity - sums[below] for edges, sums in self._edges
        )
        return (begun - finished) / self._asked
