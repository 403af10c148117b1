"""How llama-cpp-python's server is going to run llama.cpp."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from kvserve.backends.contract.arguments import Grammar
from kvserve.backends.contract.records import Request
from kvserve.backends.llamacpp import resolve as llamacpp
from kvserve.backends.llamacpp_python import history
from kvserve.backends.llamacpp_python.flags import is_true
from kvserve.core.records import record

_SPLIT_MODES: dict[int | None, str] = {0: "none", 2: "row", 3: "tensor"}


@record
class PythonServer(llamacpp.Runtime):
    _: KW_ONLY
    keeps_logits: bool
    """Those of the whole context, in host RAM."""
    names_chat_format: bool
    env_settings: Sequence[str]
    """The variables of the profile's `env` that fill a setting."""


def resolve_server(request: Request, k: str, v: str, grammar: Grammar) -> PythonServer:
    passed, env = request.passed, request.options.env
    layers, shares = llamacpp.gpu_layers(request, "--n_gpu_layers"), passed.last("--tensor_split")
    split_mode = _SPLIT_MODES.get(passed.number("--split_mode"), "layer")
    only = [passed.number("--main_gpu") or 0] if split_mode == "none" else []
    # Any variable named like a setting, in either case, fills that setting.
    settings = sorted(name for name in {*request.environment, *env} if f"--{name.lower()}" in grammar)
    return PythonServer(
        request,
        k,
        v,
        release=history.vendored(request.release),
        positions=llamacpp.gpus_with_layers(request, layers, only),
        gpu_layers=layers,
        chunk=llamacpp.chunk(request, "--n_batch"),
        full_window=True,
        cache_on_gpu=is_true(passed, "--offload_kqv", True),
        offload_bytes=request.options.kv_cache.given_offload,
        split_mode=split_mode,
        args_without_split_mode=passed.words_without(*passed.called("--split_mode")),
        shares=llamacpp.read_shares(shares.values if shares else ()),
        maps_weights=is_true(passed, "--use_mmap", True) and not is_true(passed, "--use_mlock", False),
        moves_weights=bool(passed.last("--rpc_servers")),
        inherited=[name for name in settings if name not in env],
        keeps_logits=is_true(passed, "--logits_all", False) or request.options.speculation.method == "ngram",
        names_chat_format=bool(passed.last("--chat_format")),
        env_settings=[name for name in settings if name in env],
    )
