"""What the installed SGLang said of a command. Sizes are bytes on one GPU."""

from typing import NamedTuple

from kvserve.backends.contract.effects import Effect
from kvserve.backends.contract.records import Answer, Request
from kvserve.backends.sglang import rules
from kvserve.core.records import record

_SIZED_FLAGS = (
    *("--json-model-override-args", "--model-impl", "--hybrid-kvcache-ratio", "--swa-prefix-tails"),
    *("--enable-fp4-indexer", "--indexer-kv-cache-dtype", "--qsa-indexer-dtype", "--c128-page-size"),
    *("--dsa-prefill-backend", "--dsa-decode-backend", "--dsv4-attn-backend", "--lm-head-vp-size"),
    *("--ep-num-redundant-experts", "--enable-dense-mlp-attn-tp", "--shared-experts-tp-size"),
)
"""They change nothing but the shapes of weights and pools."""


class Split(NamedTuple):
    slots: int
    opens: float
    closes: float
    """Of the bytes between these two, SGLang makes that many."""
    taken: float
    """By the slots, and by all else that does not grow with the tokens."""


@record
class Pools:
    token: float
    state: int
    slots_per_request: int
    window: int | None
    """Where there is a sliding pool."""
    sliding_ratio: float
    """0 where that pool has a fixed size."""
    fewest_tokens: int
    splits: tuple[Split, ...]


@record
class Sizes(Answer):
    settles = (
        *(rules.BACKEND_ABSENT, rules.COPIES_REFUSED, rules.COUNT_SUFFIX, rules.FLAG_REMOVED),
        *(rules.NAME_REFUSED, rules.PAGE_REFUSED, rules.TOWER_REFUSED, rules.TYPE_SPELLING),
    )

    context: int
    cache_type: str
    automatic_type: str | None
    """What `auto` stands for, once that was asked."""
    named: tuple[str | None, str | None, str | None]
    backends: tuple[str, str, str]
    """Both are the main, the prefill and the decode backend: as in the command, and as chosen."""
    page: int
    prefix_caching: bool
    fraction: float
    weights: int
    draft: int
    draft_beyond: float
    pools: Pools

    def accounts_for(self, flag: str, effect: Effect) -> bool:
        return flag in _SIZED_FLAGS


def sizes_for(request: Request, kind: str) -> Sizes | None:
    answer = request.answer
    return answer if isinstance(answer, Sizes) and answer.cache_type == kind else None
