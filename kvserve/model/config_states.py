"""The state of a recurrent layer, from the text part of config.json."""

from collections.abc import Callable

from kvserve.model.description import RecurrentState
from kvserve.model.families import Cache
from kvserve.model.metadata import Metadata

DTYPES = {"bfloat16": "bf16", "float16": "f16", "half": "f16", "float32": "f32", "float": "f32"}


def _gated_delta(config: Metadata) -> RecurrentState:
    key_dim = config.number("linear_key_head_dim")
    keys = config.number("linear_num_key_heads") * key_dim
    values = config.number("linear_num_value_heads") * config.number("linear_value_head_dim")
    conv = (2 * keys + values) * (config.number("linear_conv_kernel_dim") - 1)
    return RecurrentState(
        "gated-delta", conv, values * key_dim, DTYPES.get(config.text("mamba_ssm_dtype") or "")
    )


def _kimi_delta(config: Metadata) -> RecurrentState:
    own = config.section("linear_attn_config") or config
    return RecurrentState.kimi_delta(
        own.number("num_heads", "linear_num_heads", "linear_num_key_heads", "num_attention_heads"),
        own.number("linear_head_dim", "linear_key_head_dim", "head_dim"),
        own.number("short_conv_kernel_size", "linear_conv_kernel_dim"),
    )


def _lightning(config: Metadata) -> RecurrentState:
    heads = config.number("num_attention_heads")
    size = config.optional("head_dim") or config.number("hidden_size") // heads
    return RecurrentState("linear", 0, heads * size * size)


def _short_conv(config: Metadata) -> RecurrentState:
    return RecurrentState(
        "conv", config.number("conv_dim", "hidden_size") * (config.number("conv_L_cache") - 1), 0
    )


def mamba_width(config: Metadata) -> int:
    if heads := config.optional("mamba_num_heads"):
        return heads * config.number("mamba_head_dim")
    return config.optional("mamba_d_ssm") or config.number("mamba_expand", "expand") * config.number(
        "hidden_size"
    )


def _mamba(config: Metadata) -> RecurrentState:
    inner, size = mamba_width(config), config.number("ssm_state_size", "mamba_d_state", "state_size")
    # The first Mamba has no groups, and convolves its input alone.
    groups = (
        0
        if config.get("mamba_n_groups") == 0
        else config.number("n_groups", "mamba_n_groups", "mamba_ngroups")
    )
    conv = (inner + 2 * groups * size) * (config.number("conv_kernel", "mamba_d_conv") - 1)
    return RecurrentState("mamba", conv, inner * size, DTYPES.get(config.text("mamba_ssm_cache_dtype") or ""))


STATES: dict[Cache | None, Callable[[Metadata], RecurrentState]] = {
    Cache.GATED_DELTA: _gated_delta,
    Cache.KIMI_DELTA: _kimi_delta,
    Cache.LIGHTNING: _lightning,
    Cache.SHORT_CONV: _short_conv,
    **dict.fromkeys(
        (Cache.MAMBA, Cache.MAMBA_ALONE, Cache.MAMBA_AND_ATTENTION, Cache.MAMBA_ATTENTION_OR_FFN), _mamba
    ),
}
