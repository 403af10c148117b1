"""The environment variables that vLLM reads, or no longer reads."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import history, rules, selection
from kvserve.core.findings import Finding
from kvserve.core.releases import ALL_RELEASES

KEY_VARIABLE, CPU_CACHE_VARIABLE = "VLLM_API_KEY", "VLLM_CPU_KVCACHE_SPACE"

_RETIRED = {
    selection.BACKEND_VARIABLE: (history.ATTENTION_VARIABLES_IGNORED, "backends.vllm.attention_backend"),
    "VLLM_FLASH_ATTN_VERSION": (history.ATTENTION_VARIABLES_IGNORED, "--attention-config.flash_attn_version"),
    "VLLM_USE_TRTLLM_ATTENTION": (
        history.ATTENTION_VARIABLES_IGNORED,
        "--attention-config.use_trtllm_attention",
    ),
    "VLLM_USE_V1": (ALL_RELEASES, None),
}
"""Variables, each with the releases that ignore it, and what took its place."""


def neutralised(request: Request) -> dict[str, str]:
    """The inherited variables that would overrule the profile, each with the key to use in its place."""
    rivals = {selection.BACKEND_VARIABLE: "backends.vllm.attention_backend"}
    if not request.options.server.api_key_env:
        rivals[KEY_VARIABLE] = "server.api_key_env"
    if not request.gpus:
        rivals[CPU_CACHE_VARIABLE] = "kv_cache.size"
    return {
        name: key
        for name, key in rivals.items()
        if name in request.environment and name not in request.options.env
    }


def review_variables(request: Request) -> Iterator[Finding]:
    env = request.options.env
    for name, key in neutralised(request).items():
        yield rules.VARIABLE.found(f"{name} is set here, and is not passed on.", fix=f"Use {key}.")
    for name, (ignored, successor) in _RETIRED.items():
        if name in env and request.release in ignored:
            field = f"backends.vllm.env.{name}"
            moved = {successor: env[name]} if successor and name == selection.BACKEND_VARIABLE else {}
            yield rules.VARIABLE.found(
                f"vLLM {request.release} does not read {name}.",
                field=field,
                fix=f"Use {successor}." if successor else "Remove it.",
                set={field: None, **moved},
            )
    if CPU_CACHE_VARIABLE in env and not request.gpus:
        field = f"backends.vllm.env.{CPU_CACHE_VARIABLE}"
        yield rules.NOT_COUNTED.found(
            f"{CPU_CACHE_VARIABLE} overrules the cache size that was checked.",
            field=field,
            fix="Use kv_cache.size.",
            set={field: None},
        )
