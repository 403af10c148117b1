"""How SGLang divides its cache bytes into pools: full layers, sliding layers and recurrent state."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from math import ceil
from typing import NamedTuple

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang import history
from kvserve.backends.sglang.kernels import FP4, major
from kvserve.backends.sglang.resolve import Run
from kvserve.backends.sglang.scheduler import FEWER_RUNNING_REQUESTS
from kvserve.backends.shared.makeup import head_layers
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.records import record
from kvserve.core.units import MIB, ceil_div, round_up
from kvserve.model.description import Attention, Layer, RecurrentState
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

_EVICTION_INTERVAL = 128
_ENTRY_BYTES = 585
_BYTES_WITH_SCALES = {**dict.fromkeys(FP4, 1 / 2 + 1 / 16), "mxfp8": 1 + 1 / 32}


class Pool(NamedTuple):
    tokens: int
    """On one GPU, of the `ranks.context` that share out a request."""
    slots: int = 0
    """Recurrent states."""


@record
class Layout:
    """Bytes on one GPU."""

    run: Run
    page: int
    full: float
    """One token in the layers of the full pool."""
    sliding: float
    sliding_cap: int | None
    """Where no prefixes are kept, the sliding pool holds just the running requests."""
    state: int
    """One slot."""
    slots: int | None
    """Set where a flag fixes the number of slots."""
    needed: Pool
    draft: float = 0
    """The part of `full` that SGLang sets aside for a draft."""
    draft_beyond: float = 0
    """What a token takes in the draft's pool on top of that, and so outside the static fraction."""
    verifying: int = 0
    """The states that one running request keeps while its guesses are verified."""
    fixed: int = 0
    """Taken before the pools are sized."""

    @property
    def cell(self) -> float:
        return self.full + (0 if self.sliding_cap else self.run.sliding_ratio * self.sliding)

    def bytes_of(self, pool: Pool) -> int:
        capped = min(self.sliding_cap or 0, pool.tokens) * self.sliding
        return ceil(pool.tokens * self.cell + capped + self._states(pool.slots))

    @property
    def _most_running(self) -> int:
        return max(1, (self.run.most_requests or 0) // self.run.replicas)

    def _states(self, slots: int) -> int:
        running = self._most_running
        if self.run.request.release in history.SPLITS_STATES_WITH_DRAFTS:
            running = min(running, slots // self.run.slots_per_request) + 1
        return (slots + 1) * self.state + running * self.verifying + self.fixed

    def _slots_in(self, room: float) -> int:
        run, share = self.run, self.run.state_ratio / (1 + self.run.state_ratio)
        if not run.drafting or run.request.release not in history.SPLITS_STATES_WITH_DRAFTS:
            return max(0, int((room - self._most_running * self.verifying) * share // self.state) - 1)
        each, copies = run.slots_per_request, run.drafting.tokens * self.state
        slots = max(0, int((room * share - self.state - copies) // (self.state + copies / each)))
        # Where verifying takes less than whole copies, the difference goes to more requests.
        running = min(self._most_running, slots // each)
        more = (running + 1) * (copies - self.verifying) // (each * self.state + self.verifying)
        return max(slots, each * min(self._most_running, running + more))

    def fill(self, room: float, slots: int | None = None) -> Pool:
        """What SGLang makes of this many bytes."""
        if not self.state:
            slots = 0
        elif not (slots := self.slots or slots):
            slots = self._slots_in(room)
        rest = max(0, room - self._states(slots))
        tokens = (rest - (self.sliding_cap or 0) * self.sliding) // self.cell
        if self.sliding_cap and tokens < self.sliding_cap:
            tokens = rest // (self.full + self.sliding)
        return Pool(int(tokens) // self.page * self.page, slots)

    def least_room(self) -> int:
        """The fewest bytes that `fill` turns into the needed pool."""
        if not self.state or self.slots:
            return self.bytes_of(self.needed._replace(slots=self.slots or 0))
        if self.verifying:
            return MIB * bisect_left(range(2**24), True, key=lambda mib: self._holds(self.fill(mib * MIB)))
        for_states = (self.needed.slots + 1) * self.state / self.run.state_ratio
        return ceil(max(self.needed.tokens * self.cell, for_states) * (1 + self.run.state_ratio))

    def _holds(self, pool: Pool) -> bool:
        return pool.tokens >= self.needed.tokens and pool.slots >= self.needed.slots

    def sized(self, size: int) -> Pool:
        """SGLang's split of `size`, moved where one of the pools would be too small."""
        if not self.state:
            return self.fill(size)
        spare = self.needed.slots + (size - self.bytes_of(self.needed)) // (self.state + self.verifying)
        return self.fill(size, max(self.needed.slots, min(self.fill(size).slots, spare)))


def has_sliding_pool(run: Run) -> bool:
    request, model = run.request, run.request.model
    if run.said:
        return run.said.pools.window is not None
    if request.options.kv_cache.full_window or not model.has_window or model.is_recurrent:
        return False
    if all(each.window for each in model.attentions):
        return False
    if model.has_sinks or model.has(Quirk.SGLANG_ALWAYS_WINDOW_POOL):
        return True
    backends = {run.kernels.prefill, run.kernels.decode}
    if backends & {"aiter", "wave", "flex_attention"} or model.has(Quirk.SGLANG_NO_WINDOW_POOL):
        return False
    is_left_out = model.has(Quirk.SGLANG_NO_WINDOW_POOL_ON_FA3) and "fa3" in backends
    return request.release in history.SLIDING_POOL_FOR_ANY_FAMILY and not is_left_out


def with_spare(tokens: int, page: int) -> int:
    """A request ends a page and a token before the pool does, and its prompt is rounded up to a page."""
    return tokens + round_up(2 * page + 6, page)


def stages(request: Request) -> list[tuple[Layer, ...]]:
    """The layers of each pipeline stage. The last stages take the remainder."""
    layers = request.model.layers
    count = max(1, min(request.options.parallel.pipeline if request.gpus else 1, len(layers)))
    base, shorter = len(layers) // count, count - len(layers) % count
    starts = [stage * base + max(0, stage - shorter) for stage in range(count + 1)]
    return [layers[starts[stage] : starts[stage + 1]] for stage in range(count)]


def _held(run: Run, window: int) -> int:
    """The tokens of one request in the sliding pool."""
    guesses = run.drafting.tokens if run.drafting else 1
    return window + _EVICTION_INTERVAL * guesses + 2 * (run.kernels.page or 1)


def needed_tokens(run: Run, context: int, window: int | None) -> int:
    """Of the full pool. `window` is that of a sliding pool which grows with it."""
    request, page = run.request, run.kernels.page or 1
    running = run.per_replica(request.options.concurrency)
    tokens = running * round_up(ceil_div(context, run.ranks.context), page)
    if request.release not in history.REQUESTS_SPAN_RANKS:
        tokens = max(tokens, round_up(context, page))
    if not window:
        return tokens
    # SGLang stops unless the sliding pool exceeds the window; at first it also capped requests.
    longest = context if request.release in history.SLIDING_POOL_CAPS_REQUESTS else 0
    least = max(window + 2 * page, running * min(_held(run, window), context), longest)
    return max(tokens, round_up(ceil(least / run.sliding_ratio) + 1, page))


def layout_of(run: Run, context: int) -> Layout | None:
    request, model, page = run.request, run.request.model, run.kernels.page or 1
    if not model.attentions:
        return None
    if model.is_compressed:
        return _compressed_layout(run, context)
    is_hybrid = has_sliding_pool(run)
    full, sliding = _token_bytes(run, is_hybrid)
    draft, real_draft = _draft_bytes(run, full, is_hybrid)
    running = run.per_replica(request.options.concurrency)
    # Without prefixes, the pools hold no more than the running requests.
    cap = run.per_replica(run.most_requests) if run.most_requests and not run.kernels.prefix_caching else None
    window = max(each.window or 0 for each in model.attentions) if is_hybrid else None
    sliding_cap, chunk = None, run.schedule.chunk
    if window and cap and chunk and request.release in history.SLIDING_POOL_FOLLOWS_CAP:
        sliding_cap = round_up(_held(run, window) * cap + 2 * chunk + page, page)
    tokens = needed_tokens(run, context, None if sliding_cap else window)
    state = _per_request(run, _state_bytes) if model.is_recurrent else 0
    verifying = _per_request(run, _verifying_bytes) if state else 0
    slots = run.per_replica(run.state_cap) if run.state_cap else cap
    needed = Pool(tokens, running * run.slots_per_request if model.is_recurrent else 0)
    beyond = max(0, real_draft - draft)
    return Layout(
        run, page, full + draft, sliding, sliding_cap, state, slots, needed, draft, beyond, verifying
    )


def _compressed_layout(run: Run, context: int) -> Layout | None:
    """DeepSeek-V4's entries have one format, whatever the cache type. Other GPUs have other formats."""
    request, page = run.request, run.kernels.page or 1
    is_examined = request.release in history.COMPRESSED_POOLS and major(request) == 9
    if not is_examined or run.drafting or len(stages(request)) > 1:
        return None
    most_running = run.per_replica(run.most_requests or FEWER_RUNNING_REQUESTS)
    full = sliding = fixed = 0.0
    for attention in (layer.attention for layer in request.model.layers if layer.attention):
        sliding += _ENTRY_BYTES
        ratio, index = attention.compression or 0, attention.index_head_dim or 0
        # The float32 keys and scores of tokens that wait to be pooled: for each page, or each request.
        waiting = 8 * ratio * (attention.head_dim + index)
        if ratio:
            full += (_ENTRY_BYTES + index + 4 * (index // 128)) / ratio
        if index:
            sliding += 4 * waiting / page
        else:
            fixed += (most_running + 2) * waiting
    running = run.per_replica(request.options.concurrency)
    held = max(each.window or 0 for each in request.model.attentions) + _EVICTION_INTERVAL + 2 * page
    tokens = max(running * round_up(context, page), round_up(ceil(running * held / run.sliding_ratio), page))
    return Layout(run, page, full, sliding, None, 0, None, Pool(tokens), fixed=round(fixed))


def _pool_bytes(run: Run, attentions: list[Attention], *, is_hybrid: bool = False, spread: int = 1) -> float:
    """Of one token. `spread` GPUs share out the tokens, and so hold the same heads."""
    request, kind = run.request, run.k
    if attentions and attentions[0].sparse:
        return sum(_sparse_bytes(request, kind, each, spread) for each in attentions)
    # Beside a sliding pool SGLang counts FP4 as a whole byte.
    per_value = 1 if is_hybrid and kind in FP4 else _BYTES_WITH_SCALES.get(kind, NOMINAL_BITS[kind] / 8)
    workspace = 2 if kind == "mxfp8" and major(request) == 12 else 0
    if kind == "nvfp4" and run.kernels.prefill == "flashinfer" and not is_hybrid:
        workspace = 1
        per_value += 1 / 16 if major(request) == 10 and request.release in history.NATIVE_NVFP4 else 0
    tensor = run.ranks.attention // (spread if request.release in history.CONTEXT_RANKS_SHARE_HEADS else 1)
    values = [
        max(1, each.kv_heads // max(1, tensor)) * (each.head_dim + each.v_head_dim) for each in attentions
    ]
    return sum(values) * per_value + sum(values[:1]) * workspace


def _token_bytes(run: Run, is_hybrid: bool) -> tuple[float, float]:
    """In the full and in the sliding pool, on the stage that needs most. Shared layers get a cache too."""
    pool_bytes = partial(_pool_bytes, run, is_hybrid=is_hybrid, spread=run.ranks.context)
    full = sliding = 0.0
    for stage in stages(run.request):
        attentions = [layer.attention for layer in stage if layer.attention]
        full = max(full, pool_bytes([each for each in attentions if not (is_hybrid and each.window)]))
        sliding = max(sliding, pool_bytes([each for each in attentions if is_hybrid and each.window]))
    return full, sliding


def _draft_bytes(run: Run, full: float, is_hybrid: bool) -> tuple[float, float]:
    """What SGLang sets aside for a token of the draft, as if its layers were the model's; and the truth."""
    request, layers = run.request, draft_layers(run)
    if not layers:
        return 0, 0
    real = _pool_bytes(run, layers) * run.ranks.context
    is_counted = request.draft or request.model.config.get("num_nextn_predict_layers")
    if not is_counted or request.release not in history.LOADS_DRAFT_BEFORE_POOL:
        return 0, real
    if request.model.is_sparse:
        return real, real
    cached = sum(
        1 for each in request.model.layers if each.attention and not (is_hybrid and each.attention.window)
    )
    return full / max(1, cached) * len(layers) * run.ranks.context, real


def draft_layers(run: Run) -> list[Attention]:
    if not run.drafting or run.drafting.method == "ngram":
        return []
    return head_layers(run.request.model, run.request.draft.model if run.request.draft else None)


def _sparse_bytes(request: Request, kind: str, attention: Attention, spread: int) -> float:
    rank = attention.latent_rank or 0
    index = attention.index_head_dim or 0
    if request.release in history.INDEXER_IN_EVERY_LAYER:
        index = max(each.index_head_dim or 0 for each in request.model.attentions)
    is_raw = major(request) in ((10,) if request.model.has(Quirk.SGLANG_PACKS_FP8_ON_SM120) else (10, 12))
    if kind == "fp8_e4m3" and major(request) and not is_raw:
        latent = rank + 4 * (rank // 128) + 2 * (attention.head_dim - rank)  # scales, and RoPE in bf16
    else:
        latent = attention.head_dim * NOMINAL_BITS[kind] // 8
    return latent + (index + 4 * (index // 128)) * spread


def _state_bytes(run: Run, state: RecurrentState) -> int:
    # SGLang reads the type of gated-delta configs; Nemotron's key for it has another name.
    own = state.ssm_dtype if state.kind == "gated-delta" else None
    is_wide = (run.state_dtype or own or "f32") in ("f32", "float32")
    return 2 * state.conv_values + state.ssm_values * (4 if is_wide else 2)


def _verifying_bytes(run: Run, state: RecurrentState) -> int:
    """A state for each guess. For a chain of guesses, gated-delta layers can keep just each one's update."""
    drafting, config = run.drafting, Metadata(run.request.model.config)
    if not drafting:
        return 0
    size, history_length = config.optional("linear_key_head_dim"), config.optional("linear_conv_kernel_dim")
    if size and drafting.branches == 1 and run.request.release in history.VERIFIES_WITHOUT_STATES:
        updates = state.ssm_values // size**2 * (2 * size + 1)
        window = 1 + (drafting.tokens - 1) / max(1, (history_length or 4) - 1)
        return round(2 * state.conv_values * window) + 4 * updates * drafting.tokens
    return drafting.tokens * _state_bytes(run, state)


def _per_request(run: Run, size: Callable[[Run, RecurrentState], int]) -> int:
    per_stage = (sum(size(run, each.state) for each in stage if each.state) for stage in stages(run.request))
    return ceil_div(max(per_stage), run.ranks.attention)
