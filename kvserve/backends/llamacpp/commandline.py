"""Other people's llama-server commands (llama.cpp b5649 to 1.0.0, common/arg.cpp and preset.cpp)."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.commandline import CommandLine, Default, FromVariables, truth
from kvserve.backends.llamacpp import history, overrides
from kvserve.backends.llamacpp.companion_flags import as_path
from kvserve.backends.llamacpp.resolve import TRUE_WORDS
from kvserve.core.releases import Release

_PREFIX = "LLAMA_ARG_"
# Every other variable is the flag's name in capitals.
_IRREGULAR = {
    "BATCH": "batch-size",
    "UBATCH": "ubatch-size",
    "N_PARALLEL": "parallel",
    "ROPE_SCALING_TYPE": "rope-scaling",
    "STATIC_PATH": "path",
    "ENDPOINT_METRICS": "metrics",
    "ENDPOINT_PROPS": "props",
    "ENDPOINT_SLOTS": "slots",
    "THINK": "reasoning-format",
    "THINK_BUDGET": "reasoning-budget",
}
# The router keeps these for itself, whatever a preset says (tools/server/server-models.cpp).
_ROUTER_KEYS = ("load-on-startup", "stop-timeout", "dedup-cache-models", "version", "host", "port", "api-key")
_ROUTER_FLAGS = ("--models-dir", "--models-max", "--models-autoload", "--models-memory-margin")
_HUB_FILE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/resolve/main/([^?]+)(\?.*)?")


class LlamaCppCommandLine(CommandLine):
    program = r"(ik[_-])?llama[-_]server([-_.].*)?(?<!\.sh)(?<!\.log)(?<!\.bat)(?<!\.service)"
    tool_command = r"llama server?"
    image = r"(ik[_-])?llama[._-]?(cpp|server)(?![._-]python)(-.*)?"
    image_env: ClassVar = {"LLAMA_ARG_HOST": "0.0.0.0", "LLAMA_ARG_PORT": "8080"}
    model_flags = ("--model", "--hf-repo", "--hf-file", "--model-url")
    key_variable = "LLAMA_API_KEY"
    config_flag = "--models-preset"
    config_is_ini = True

    def model(self, passed: Passed) -> str | None:
        repo, file = passed.value("--hf-repo"), passed.value("--hf-file")
        if repo:
            return f"{repo.partition(':')[0]}:{file}" if file else repo
        if on_hub := _HUB_FILE.fullmatch(passed.value("--model-url") or ""):
            return f"{on_hub[1]}:{on_hub[2]}"
        return as_path(file) if (file := passed.value("--model")) else None

    def respelt(self, flag: PassedFlag, passed: Passed) -> list[str] | None:
        if flag.is_called(*_ROUTER_FLAGS) and self.model(passed):
            return []
        is_fit = flag.is_called("--fit") or (
            flag.is_called("--n-gpu-layers") and flag.value in ("auto", "-1")
        )
        if is_fit and _fits(passed):
            return []  # `defaults` has the keys that stand for these
        if flag.is_called("--spec-type") and len(uses := passed.called("--spec-type")) > 1:
            return [flag.name, ",".join(each.value for each in uses)] if flag is uses[-1] else []
        # The first match wins, and a key would come before all of args.
        if flag.is_called("--cpu-moe", "--n-cpu-moe"):
            with suppress(ValueError):
                earlier = Passed(passed[: passed.index(flag)]).called("--override-tensor")
                if any(each.gpu is not None for one in earlier for each in overrides.read_override(one)):
                    moved = overrides.read_override(flag)
                    return ["--override-tensor", f"{moved[0].pattern}=CPU"] if moved else []
        return None

    def from_variables(self, env: Mapping[str, str]) -> FromVariables:
        found = FromVariables()
        for name, value in env.items():
            key = self._key_of(name)
            if key and f"--{key}" in self.grammar:
                # The NO_ form of a switch counts whatever its value.
                found.weak += self.setting_words(key, "true" if key.startswith("no-") else value)
                found.names.add(name)
        return found

    def _key_of(self, variable: str) -> str | None:
        stem = variable.removeprefix(_PREFIX)
        return None if stem == variable else _IRREGULAR.get(stem, stem.lower().replace("_", "-"))

    def setting_words(self, key: str, value: str) -> list[str]:
        words = super().setting_words(self._key_of(key) or key, value)
        if words[:1] in (["--flash-attn"], ["-fa"]) and (is_on := truth(words[-1])) is not None:
            return [words[0], "on" if is_on else "off"]
        return words

    def servers_in(self, config: Mapping[str, Any]) -> list[tuple[str | None, Mapping[str, Any]]]:
        shared, servers = self._by_flag(config.get("*", {})), list[tuple[str | None, Mapping[str, Any]]]()
        for name, section in config.items():
            if name != "*":
                settings = dict((shared | self._by_flag(section)).values())
                words = [word for key, value in settings.items() for word in self.setting_words(key, value)]
                is_repo = "/" in name and not self.grammar.split(words).last(*self.model_flags)
                servers.append((name, {**({"hf-repo": name} if is_repo else {}), "alias": name, **settings}))
        return servers or [(None, dict(shared.values()))]

    def _by_flag(self, section: Mapping[str, str]) -> dict[str, tuple[str, str]]:
        """A preset has one value for each flag, however its key is spelt."""
        settings = {}
        for key, value in section.items():
            name = self.flag_for(self._key_of(key) or key)
            known = self.grammar.by_name.get(name)
            if name.lstrip("-") not in _ROUTER_KEYS:
                settings[known.names[0] if known else name] = (key, value)
        return settings

    def defaults(self, passed: Passed, release: Release | None) -> Iterable[Default]:
        build = release or self.backend.newest
        name = f"llama-server {build}"
        if build in history.FITS_BY_ITSELF:
            yield from _fitted(passed)
        else:
            slots = 1 if passed.is_on("--kv-unified") else max(1, passed.number("--parallel") or 1)
            yield Default("context", max(1, 4096 // slots), f"Without -c, {name} has 4096 cells.")
        if build in history.FOUR_SLOTS_BY_DEFAULT and (passed.number("--parallel") or -1) < 0:
            yield Default("max_requests", 4, "Without -np, llama-server has 4 slots that share one pool.")
        if build not in history.FLASH_ATTENTION_MODES:
            yield Default("flash_attention", "off", f"Without -fa, {name} has it off.")
        if build not in history.SHIFT_IS_OPT_IN:
            yield Default("kv_cache.overflow", "shift", f"{name} shifts the context by default.")
        if build not in history.GPU_BY_DEFAULT:
            yield Default("gpu_layers", 0, f"Without -ngl, {name} uses no GPU.")
        if passed.is_on("--context-shift") or build not in history.SHIFT_IS_OPT_IN:
            yield Default("kv_cache.keep_tokens", 0, "Without --keep, a shift keeps no tokens.")
        if release and release in history.PORT_9931:
            yield Default("server.port", 9931, f"Without --port, {name} listens on 9931.")
        else:
            later = f"9931 from {history.PORT_9931.since}".removesuffix(".0")
            yield Default("server.port", 8080, f"Without --port, llama-server listens on 8080 ({later}).")

    def departures(self, passed: Passed) -> Iterable[str]:
        if passed.last("--fit-target", "--fit-ctx"):
            yield "kvserve plans the fit itself, and turns --fit off; memory_fraction leaves a margin free."

    def nearest(self, settings: Mapping[str, object]) -> Iterable[Default]:
        slots = settings.get("concurrency")
        if settings.get("context") == "model" and isinstance(slots, int) and slots > 1:
            reason = (
                f"-c 0 gives each of the {slots} slots 1/{slots} of the model's context, which a profile "
                "cannot say. Here the slots share a pool of that same size. For separate slots, "
                f"set context to the model's limit / {slots}, and concurrency to {slots}."
            )
            yield Default("concurrency", None, "")
            yield Default("max_requests", slots, reason)

    def fault_in(self, flag: PassedFlag) -> str | None:
        if flag.is_called("--cache-type-k", "--cache-type-v"):
            return f"{flag.value} is not a cache type of mainline llama.cpp, so f16 stands in for it"
        number = re.match(r"\d+", flag.value)
        if number and flag.is_called("--ctx-size", "--parallel", "--cache-ram", "--ubatch-size", "--port"):
            return f"llama-server reads that as {number[0]}; write a plain whole number"
        return None


def _fits(passed: Passed) -> bool:
    return (passed.value("--fit") or "on") in TRUE_WORDS


def _fitted(passed: Passed) -> Iterable[Default]:
    """What llama-server's own --fit chooses (common/fit.cpp). It moves nothing once a flag places tensors."""
    if not _fits(passed):
        yield Default("context", "model", "Without -c and --fit, llama-server takes the model's context.")
        return
    yield Default("context", "max", "Without -c, llama-server takes the longest context that fits.")
    is_split = passed.last("--tensor-split") or passed.value("--split-mode") in ("row", "tensor")
    moves = [flag for flag in passed.called(*overrides.FLAGS) if flag.value != "0"]
    if not (is_split or moves or passed.last("--n-gpu-layers")):
        yield Default("cpu_experts", "auto", "Without -ngl, llama-server moves experts to the CPU to fit.")
        yield Default("gpu_layers", "auto", "Without -ngl, llama-server leaves layers on the CPU to fit.")


COMMAND_LINE = LlamaCppCommandLine
