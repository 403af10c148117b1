"""How each engine's flags and variables change where it looks for weights, and which it takes."""

from dataclasses import replace

from kvserve.backends.contract.arguments import Passed
from kvserve.model.loading import Loading
from kvserve.profile.schema import Options

_READ_HUB_FILES = (
    *("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor"),
    *("bitsandbytes", "layered", "runai_streamer"),
)
# SGLang 1.0.1 tells these by name (hf_transformers/mistral_utils.py).
_CONSOLIDATED_ON_SGLANG = ("mistral-large-3", "mistral-small-4", "leanstral")
_TRUE = ("1", "true", "on", "enabled")


def loading_of(engine: str, options: Options, passed: Passed) -> Loading:
    loading = Loading(tuple(options.env.items()))
    env = loading.environment
    if engine == "llamacpp":
        takes_projector = options.model.vision in (None, "on") and _finds_projector(options.env, passed)
        return replace(loading, download_dir=env.get("LLAMA_CACHE"), takes_projector=takes_projector)
    if engine not in ("vllm", "sglang"):
        return loading
    form, name = (passed.value("--load-format") or "auto").lower(), (options.model.hf or "").lower()
    unasked = engine == "vllm" or any(part in name for part in _CONSOLIDATED_ON_SGLANG)
    uses_modelscope = env.get(f"{engine.upper()}_USE_MODELSCOPE", "").lower() in _TRUE
    return replace(
        loading,
        download_dir=passed.value("--download-dir"),
        prefers_consolidated=form == "mistral" or (form == "auto" and unasked),
        takes_hub_files=form in _READ_HUB_FILES and not uses_modelscope,
    )


def _finds_projector(env: dict[str, str], passed: Passed) -> bool:
    """llama-server takes the repository's own, unless it is given another or told to take none."""
    if passed.last("--mmproj", "--mmproj-url") or {"LLAMA_ARG_MMPROJ", "LLAMA_ARG_MMPROJ_URL"} & set(env):
        return False
    if switch := passed.last("--mmproj-auto", "--no-mmproj"):
        return switch.name == "--mmproj-auto"
    refused = {"LLAMA_ARG_NO_MMPROJ", "LLAMA_ARG_NO_MMPROJ_AUTO"} & set(env)
    return not refused and env.get("LLAMA_ARG_MMPROJ_AUTO", "1") in _TRUE
