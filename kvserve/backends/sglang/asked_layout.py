"""The layout that the installed SGLang's own sizing was seen to follow."""

from bisect import bisect_left, bisect_right

from kvserve.backends.sglang import overheads
from kvserve.backends.sglang.answer import Sizes, Split
from kvserve.backends.sglang.layout import Layout, Pool, needed_tokens
from kvserve.backends.sglang.resolve import Run
from kvserve.core.records import record


def _along(points: list[tuple[float, float]], x: float, slope: float) -> float:
    """On the line through the nearest two points, or with `slope` through the only one."""
    at = max(0, min(bisect_right(points, x, key=lambda point: point[0]) - 1, len(points) - 2))
    (x0, y0), *rest = points[at : at + 2]
    return y0 + (x - x0) * ((rest[0][1] - y0) / (rest[0][0] - x0) if rest else slope)


@record
class AskedLayout(Layout):
    splits: tuple[Split, ...] = ()

    def _taken_by(self, slots: float) -> float:
        return _along([(each.slots, each.taken) for each in self.splits], slots, self.state)

    def _slots_of(self, room: float) -> float:
        return _along([(each.opens, each.slots) for each in self.splits], room, 0)

    def _states(self, slots: int) -> int:
        return round(self._taken_by(slots))

    def _slots_in(self, room: float) -> int:
        seen = (each.slots for each in self.splits if each.opens <= room < each.closes)
        return next(seen, max(0, int(self._slots_of(room))))

    def least_room(self) -> int:
        if not self.state or self.slots:
            return super().least_room()

        def holds(room: int) -> bool:
            # In fractions of a slot, or a little more room could open one and take tokens away.
            slots = self._slots_of(room)
            return (
                slots >= self.needed.slots and room - self._taken_by(slots) >= self.needed.tokens * self.cell
            )

        return bisect_left(range(2**44), True, key=holds)


def asked_layout(run: Run, said: Sizes, context: int) -> Layout:
    pools, running = said.pools, run.per_replica(run.request.options.concurrency)
    # SGLang takes the encoder's caches out of the room, and kvserve counts them as overhead.
    media = overheads.ENCODER_CACHES.likely * run.media.is_served
    splits = tuple(Split(slots, *(size - media for size in sizes)) for slots, *sizes in pools.splits)
    tokens = needed_tokens(run, context, pools.window if pools.sliding_ratio else None)
    fixed_slots = splits[0].slots if len(splits) == 1 else None
    return AskedLayout(
        run,
        said.page,
        full=pools.token,
        sliding=0,
        sliding_cap=None,
        state=pools.state,
        slots=run.per_replica(run.state_cap) if run.state_cap else fixed_slots,
        needed=Pool(max(tokens, pools.fewest_tokens), running * pools.slots_per_request),
        draft_beyond=said.draft_beyond,
        splits=splits,
    )
