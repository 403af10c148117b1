"""What `llama-fit-params --fit-print on --verbose` says of a model's layers, cache and weights."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kvserve.core.units import MIB
from kvserve.model.description import Attention, Layer, RecurrentState, latent_attention

_STATE_VALUE_BYTES = 4
# From a cache's first line to that of its size.
_CACHE = re.compile(
    r"(?P<lines>.*?)llama_(?P<kind>kv_cache|memory_recurrent): size = *(?P<size>[\d.]+) MiB "
    r"\( *(?P<cells>\d+) cells[^\n]*?: *(?P<first>[\d.]+) MiB[^\n]*?: *(?P<second>[\d.]+) MiB",
    re.DOTALL,
)
_REFUSAL = re.compile(r"\bE (?:llama_model_load: (?=error loading model)|llama_init_from_model: )(.*)")
# These say nothing about the command: the tool met them here and now.
_MISHAP = re.compile(r"alloc|failed to (open|read|load|initialize .* backend)|read error|vk::|CUDA error")


class Report(NamedTuple):
    layers: tuple[Layer, ...]
    """With those for multi-token prediction. They leave out a layer's second cache, such as an indexer's."""
    cache_bytes: int
    """The sum of the caches that the log lists, each to 0.01 MiB."""
    least_bytes: int
    """All that the context holds, listed or not, rounded down to MiB."""
    cells: int
    gpu_weights: tuple[int, ...]
    """For each GPU in use, rounded down to MiB."""


def refusal_in(log: str) -> str | None:
    found = _REFUSAL.search(log)
    return found[1] if found and not _MISHAP.search(found[1]) else None


def complaint_in(log: str) -> str:
    """Its first error, or else its last line."""
    found = re.search(r"\bE (.*)|(GGML_ASSERT.*)", log)
    return found[found.lastindex or 0] if found else log.strip().rpartition("\n")[2] or "it printed nothing"


def read_report(output: str) -> Report | None:
    """None where a part is missing: the tool may exit before it has written all of its log."""
    table = re.findall(r"(\S+) (\d+) (\d+) \d+ $", output, re.MULTILINE)
    cells = re.search(r"llama_context: n_ctx += (\d+)", output)
    is_past_caches = re.search("enumerating backends|compute buffer size", output)
    if not (table and cells and is_past_caches):
        return None
    sizes = re.findall(r"\w(?:: |: .* layers = \d+, )size = *([\d.]+) MiB", output)
    try:
        layers = _layers(output)
    except (IndexError, ZeroDivisionError):  # The log has another form than that of the known releases.
        return None
    return Report(
        layers,
        round(sum(map(float, sizes)) * MIB),
        sum(int(context) for _, _, context in table) * MIB,
        int(cells[1]),
        tuple(int(weights) * MIB for name, weights, _ in table if name[-1].isdigit()),
    )


def _layers(log: str) -> tuple[Layer, ...]:
    # The output matrix is assigned as one more layer.
    layers = [Layer()] * (len(re.findall(r"layer +\d+ assigned to device", log)) - 1)
    for cache in _caches(log):
        held = [int(at) for at in re.findall(r"layer +(\d+): dev = ", cache["lines"])]
        for at in held:
            if cache["kind"] == "memory_recurrent":
                layers[at] = replace(layers[at], state=_state(cache, len(held)))
            elif not layers[at].attention:
                layers[at] = replace(layers[at], attention=_attention(log, cache, at))
    return tuple(layers)


def _caches(log: str) -> Iterator[re.Match[str]]:
    at = 0
    while cache := _CACHE.match(log, at):
        yield cache
        at = cache.end()


def _figure(log: str, name: str, layer: int = 0) -> int:
    """It is printed once where all layers agree, and as a list otherwise."""
    values = re.findall(r"\d+", re.findall(rf"print_info: {name} += (.*)", log)[0])
    return int(values[layer if len(values) > 1 else 0])


def _attention(log: str, cache: re.Match[str], layer: int) -> Attention | None:
    names = ("n_head", "n_head_kv", "n_embd_k_gqa", "n_embd_v_gqa")
    heads, kv_heads, keys, values = (_figure(log, name, layer) for name in names)
    if not kv_heads:
        return None
    window = _figure(log, "n_swa") if re.search(r"creating +SWA", cache["lines"]) else None
    if float(cache["first"]) and not float(cache["second"]):  # It stores no values.
        return replace(latent_attention(heads, values, keys - values), window=window)
    return Attention(heads, kv_heads, keys // kv_heads, values // kv_heads, window)


def _state(cache: re.Match[str], layers: int) -> RecurrentState:
    each = MIB / (_STATE_VALUE_BYTES * layers * int(cache["cells"]))
    whole, convolution = (round(float(cache[part]) * each) for part in ("size", "first"))
    return RecurrentState("linear", convolution, whole - convolution)
