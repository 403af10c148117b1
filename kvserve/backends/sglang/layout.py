"""How SGLang divides its cache bytes into pools: full layers, sliding layers and recurrent state."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang import history
from kvserve.backends.sglang.kernels import FP4, is_on_amd, major
from kvserve.backends.sglang.resolve import Run
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.units import ceil_div, round_up
from kvserve.model.description import Attention, Layer, RecurrentState
from kvserve.model.quirks import Quirk

_EVICTION_INTERVAL = 128
_BYTES_WITH_SCALES = {**dict.fromkeys(FP4, 1 / 2 + 1 / 16), "mxfp8": 1 + 1 / 32}


class Pool(NamedTuple):
    tokens: int
    slots: int = 0
    """Recurrent states."""


@dataclass(frozen=True)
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

    @property
    def cell(self) -> float:
        return self.full + (0 if self.sliding_cap else self.run.sliding_ratio * self.sliding)

    def bytes_of(self, pool: Pool) -> int:
        capped = min(self.sliding_cap or 0, pool.tokens) * self.sliding
        return ceil(pool.tokens * self.cell + capped + (pool.slots + 1) * self.state)

    def fill(self, room: float, slots: int | None = None) -> Pool:
        """What SGLang makes of this many bytes."""
        if not self.state:
            slots = 0
        elif not (slots := self.slots or slots):
            slots = max(0, int(room * self.run.state_ratio / (1 + self.run.state_ratio) // self.state) - 1)
        rest = max(0, room - (slots + 1) * self.state)
        tokens = (rest - (self.sliding_cap or 0) * self.sliding) // self.cell
        if self.sliding_cap and tokens < self.sliding_cap:
            tokens = rest // (self.full + self.sliding)
        return Pool(int(tokens) // self.page * self.page, slots)

    def least_room(self) -> int:
        """The fewest bytes that `fill` turns into the needed pool."""
        if not self.state or self.slots:
            return self.bytes_of(self.needed._replace(slots=self.slots or 0))
        for_states = (self.needed.slots + 1) * self.state / self.run.state_ratio
        return ceil(max(self.needed.tokens * self.cell, for_states) * (1 + self.run.state_ratio))

    def sized(self, size: int) -> Pool:
        """SGLang's split of `size`, moved where one of the pools would be too small."""
        if not self.state:
            return self.fill(size)
        spare = int(size - self.needed.tokens * self.cell) // self.state - 1
        return self.fill(size, max(self.needed.slots, min(self.fill(size).slots, spare)))


def has_sliding_pool(run: Run) -> bool:
    request, model = run.request, run.request.model
    if request.options.kv_cache.full_window or not model.has_window or model.is_recurrent:
        return False
    if all(each.window for each in model.attentions):
        return False
    if model.has_sinks or model.has(Quirk.SGLANG_ALWAYS_WINDOW_POOL):
        return True
    backends = {run.kernels.prefill, run.kernels.decode}
    if is_on_amd(request) or "flex_attention" in backends or model.has(Quirk.SGLANG_NO_WINDOW_POOL):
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


def layout_of(run: Run, context: int) -> Layout | None:
    request, model, page = run.request, run.request.model, run.kernels.page or 1
    if not model.attentions:
        return None
    is_hybrid = has_sliding_pool(run)
    tensor = max(1, request.options.parallel.tensor // run.replicas) if request.gpus else 1
    full, sliding = _token_bytes(run, tensor, is_hybrid)
    running = run.per_replica(request.options.concurrency)
    # Without prefixes, the pools hold no more than the running requests.
    cap = run.per_replica(run.running_cap) if run.running_cap and not run.kernels.prefix_caching else None
    tokens, sliding_cap = running * round_up(context, page), None
    if is_hybrid:
        window = max(each.window or 0 for each in model.attentions)
        held = window + _EVICTION_INTERVAL + 2 * page
        if cap and (chunk := run.schedule.chunk) and request.release in history.SLIDING_POOL_FOLLOWS_CAP:
            sliding_cap = round_up(held * cap + 2 * chunk + page, page)
        else:
            # SGLang stops unless the sliding pool exceeds the window; at first it also capped requests.
            longest = context if request.release in history.SLIDING_POOL_CAPS_REQUESTS else 0
            least = max(window + 2 * page, running * min(held, context), longest)
            tokens = max(tokens, round_up(ceil(least / run.sliding_ratio) + 1, page))
    state = _state_bytes(run, tensor) if model.is_recurrent else 0
    slots = run.per_replica(run.state_cap) if run.state_cap else cap
    needed = Pool(tokens, running * run.slots_per_request if model.is_recurrent else 0)
    return Layout(run, page, full, sliding, sliding_cap, state, slots, needed)


def _token_bytes(run: Run, tensor: int, is_hybrid: bool) -> tuple[float, float]:
    """In the full and in the sliding pool, on the stage that needs most. Shared layers get a cache too."""
    request, kind = run.request, run.k
    # Beside a sliding pool SGLang counts FP4 as a whole byte.
    per_value = 1 if is_hybrid and kind in FP4 else _BYTES_WITH_SCALES.get(kind, NOMINAL_BITS[kind] / 8)
    workspace = 2 if kind == "mxfp8" and major(request) == 12 else 0
    if kind == "nvfp4" and run.kernels.prefill == "flashinfer" and not is_hybrid:
        workspace = 1
        per_value += 1 / 16 if major(request) == 10 and request.release in history.NATIVE_NVFP4 else 0

    def values(attention: Attention) -> int:
        return max(1, attention.kv_heads // tensor) * (attention.head_dim + attention.v_head_dim)

    def pool_bytes(attentions: list[Attention]) -> float:
        if attentions and attentions[0].sparse:
            return sum(_sparse_bytes(request, kind, each) for each in attentions)
        return sum(map(values, attentions)) * per_value + sum(map(values, attentions[:1])) * workspace

    full = sliding = 0.0
    for stage in stages(request):
        attentions = [layer.attention for layer in stage if layer.attention]
        full = max(full, pool_bytes([each for each in attentions if not (is_hybrid and each.window)]))
        sliding = max(sliding, pool_bytes([each for each in attentions if is_hybrid and each.window]))
    return full, sliding


def _sparse_bytes(request: Request, kind: str, attention: Attention) -> float:
    rank = attention.latent_rank or 0
    index = attention.index_head_dim or 0
    if request.release in history.INDEXER_IN_EVERY_LAYER:
        index = max(each.index_head_dim or 0 for each in request.model.attentions)
    is_raw = major(request) in ((10,) if request.model.has(Quirk.SGLANG_PACKS_FP8_ON_SM120) else (10, 12))
    if kind == "fp8_e4m3" and major(request) and not is_raw:
        latent = rank + 4 * (rank // 128) + 2 * (attention.head_dim - rank)  # scales, and RoPE in bf16
    else:
        latent = attention.head_dim * NOMINAL_BITS[kind] // 8
    return latent + index + 4 * (index // 128)


def _state_bytes(run: Run, tensor: int) -> int:
    def size(state: RecurrentState) -> int:
        # SGLang reads the type of gated-delta configs; Nemotron's key for it has another name.
        own = state.ssm_dtype if state.kind == "gated-delta" else None
        is_wide = (run.state_dtype or own or "f32") in ("f32", "float32")
        return 2 * state.conv_values + state.ssm_values * (4 if is_wide else 2)

    per_stage = (sum(size(layer.state) for layer in stage if layer.state) for stage in stages(run.request))
    return ceil_div(max(per_stage), tensor)
