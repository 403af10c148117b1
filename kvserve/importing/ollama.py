"""An Ollama model and its server's variables, as the llama-server command that Ollama would start.

Ollama writes that command in llm/llama_server.go.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kvserve.backends.contract.commandline import truth
from kvserve.core.errors import UsageError
from kvserve.importing.modelfile import Statement, statements_of
from kvserve.importing.paths import is_windows_path
from kvserve.importing.records import Note, Place, Reading, Server, info, warning
from kvserve.importing.variables import shown, unresolved
from kvserve.profile.values import OLLAMA

SERVER_FILES = (
    *("override.conf", "ollama.service"),
    *("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"),
)
"""Where the server of a Modelfile is sought."""

_PORT = "11434"
_SMALLEST_DEFAULT_CONTEXT = "4096"
_PARAMETERS = {
    "num_batch": "--batch-size {0} --ubatch-size {0}",
    "num_gpu": "--n-gpu-layers {}",
    "num_thread": "--threads {}",
    "num_keep": "--context-shift --keep {}",
    "main_gpu": "--split-mode none --main-gpu {}",
    "num_predict": "--n-predict {}",
    "temperature": "--temp {}",
    "typical_p": "--typical {}",
    "seed": "--seed {}",
    "top_k": "--top-k {}",
    "top_p": "--top-p {}",
    "min_p": "--min-p {}",
    "repeat_last_n": "--repeat-last-n {}",
    "repeat_penalty": "--repeat-penalty {}",
    "presence_penalty": "--presence-penalty {}",
    "frequency_penalty": "--frequency-penalty {}",
}
_ZERO_IS_UNSET = ("num_batch", "num_thread")
_IGNORED = re.compile(
    r"penalize_newline|low_vram|f16_kv|logits_all|vocab_only|use_mlock|mirostat(_tau|_eta)?"
)
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
_DRAFT_TOKENS = "4"
_MOVED = "The profile is for llama-server, which has no /api routes, and its own defaults for sampling."
_NO_SERVER = (
    "A Modelfile does not hold the cache type or the number of slots, so Ollama's defaults stand: f16 and "
    "one slot. To import yours, put its ollama.service or compose file in the same folder."
)
_OF_THE_PROMPT = ("TEMPLATE", "SYSTEM", "MESSAGE", "RENDERER", "PARSER")


def ollama_servers(modelfiles: Sequence[str], daemons: Sequence[Place], reading: Reading) -> Iterator[Server]:
    """`daemons` are where `ollama serve` runs. Either half may be missing."""
    name = reading.source
    if not modelfiles and (beside := reading.neighbour("Modelfile")):
        name, modelfiles = "Modelfile", [beside]
        daemons = [each.noting(info("The model is that of the Modelfile in the folder.")) for each in daemons]
    for text in modelfiles or [""]:
        statements = list(statements_of(text))
        if broken := next((each for each in statements if each.value is None), None):
            raise UsageError(
                f"{name}:{broken.line}: the quotes of {broken.instruction} never close; end them"
            )
        for daemon in daemons or (None,):
            reading.spend(len(text))
            yield _server(statements, daemon, reading.folder)


def _server(statements: Sequence[Statement], daemon: Place | None, folder: Path) -> Server:
    place = daemon or Place("Modelfile", supplied=("$PORT",))
    own = {key: value.strip("\"' ") for key, value in place.env.items() if key.startswith("OLLAMA_")}
    parameters = {each.name: each.value or "" for each in statements if each.instruction == "PARAMETER"}
    notes = [info(_MOVED), *([] if daemon else [info(_NO_SERVER)])]
    # Each of these removes what it reads, so that the rest can be named.
    files = [*_weights(statements, folder, notes), *_draft(statements, parameters, folder, notes)]
    words = [*files, *_cache(parameters, own, notes), *_parameters(parameters)]
    words += _address(own, daemon) if daemon else ["--port", unresolved("$PORT")]
    notes += _left_behind(statements, parameters, own)
    # The Modelfile's paths are the host's, wherever the server runs.
    container = place.container and replace(place.container, mounts={path: path for path in files})
    env = {key: value for key, value in place.env.items() if not key.startswith("OLLAMA_")}
    place = replace(place, env=env, folder="", container=container)
    return Server("llamacpp", tuple(words), place.noting(*notes))


def _values(statements: Sequence[Statement], instruction: str) -> list[str]:
    return [each.value for each in statements if each.instruction == instruction and each.value]


def _located(path: str, folder: Path, notes: list[Note]) -> str:
    if path.startswith(("/", "~")) or is_windows_path(path):
        return path
    if not path.lower().endswith((".gguf", ".bin")):
        notes.append(warning(f"llama-server loads only GGUF files; convert {path} if it is none."))
    return os.path.normpath(folder.absolute() / path) if folder.parts else f"./{path.removeprefix('./')}"


def _is_file(source: str, folder: Path) -> bool:
    """Ollama looks on the disk first, and then takes it for a name."""
    looks_so = re.match(r"(?i)[./~]|.*\.(gguf|bin|safetensors)$", source) or is_windows_path(source)
    return bool(looks_so) or os.path.exists(folder / source)  # noqa: PTH110 (Path.exists raises on a long name)


def _weights(statements: Sequence[Statement], folder: Path, notes: list[Note]) -> list[str]:
    """More FROM lines name the model's other shards, or its projector."""
    sources = [source for source in _values(statements, "FROM") if not _LATER_SHARD.search(source)]
    sources.sort(key=lambda source: "mmproj" in source.lower())
    words: list[str] = []
    for source in sources:
        on_hub = re.fullmatch(r"(?i)(?:https://)?(?:hf|huggingface)\.co/(.+?)(?::latest)?", source)
        is_file = not on_hub and _is_file(source, folder)
        if is_file and "--mmproj" not in words:
            words += ["--mmproj" if words else "--model", _located(source, folder, notes)]
        elif words:
            notes.append(warning(f"A profile is one model, so FROM {source} is left out."))
        elif on_hub:
            words += ["--hf-repo", on_hub[1]]
        else:
            words += ["--model", OLLAMA + source]
            notes.append(info(f"Parameters that {source} has in Ollama's store are not imported."))
    if adapters := _values(statements, "ADAPTER"):
        words += ["--lora", _located(adapters[-1], folder, notes)]
    if len(adapters) > 1:
        notes.append(info("Ollama keeps only the last ADAPTER, and so does the profile."))
    return words


def _draft(
    statements: Sequence[Statement], parameters: dict[str, str], folder: Path, notes: list[Note]
) -> list[str]:
    """Without DRAFT, a number of tokens turns on the model's own MTP layers."""
    drafts = _values(statements, "DRAFT")
    tokens = parameters.pop("draft_num_predict", _DRAFT_TOKENS if drafts else "0")
    if tokens == "0" or tokens.startswith("-"):
        return []
    reason = "Ollama tells the kind of speculation from the GGUF, which is not read; the profile assumes MTP."
    notes.append(warning(reason, "speculation.method"))
    words = ["--spec-type", "draft-mtp", "--spec-draft-n-max", tokens]
    return [*words, "--model-draft", _located(drafts[-1], folder, notes)] if drafts else words


def _cache(parameters: dict[str, str], variables: dict[str, str], notes: list[Note]) -> list[str]:
    for_all = variables.pop("OLLAMA_CONTEXT_LENGTH", "")
    context = next((each for each in (parameters.pop("num_ctx", ""), for_all) if each not in ("", "0")), "")
    slots = variables.pop("OLLAMA_NUM_PARALLEL", "").lstrip("0") or "1"
    if not context:
        reason = (
            "Without num_ctx, Ollama gives 4096 tokens, or 32768 from 24 GiB of GPU memory, or 262144 from "
            "48 GiB. The profile has the smallest; `ollama ps` shows yours."
        )
        notes.append(warning(reason, "context"))
    if not re.fullmatch("[0-9]{1,4}", slots):
        notes.append(warning(f"OLLAMA_NUM_PARALLEL={shown(slots)} is not a number, so one slot stands."))
        slots = "1"
    cells = context or _SMALLEST_DEFAULT_CONTEXT
    if re.fullmatch(r"[0-9]{1,9}|[0-9]{1,3}([,_][0-9]{3}){1,2}", cells):
        cells = str(int(re.sub("[,_]", "", cells)) * int(slots))
    words = ["--ctx-size", cells, "--parallel", slots]
    if (is_fused := truth(variables.get("OLLAMA_FLASH_ATTENTION", ""))) is not None:
        del variables["OLLAMA_FLASH_ATTENTION"]
        words += ["--flash-attn", "on" if is_fused else "off"]
    cache_type = variables.pop("OLLAMA_KV_CACHE_TYPE", "") or "f16"
    if is_fused is False and cache_type.lower().startswith("q"):
        notes.append(warning(f"A {cache_type} cache needs flash attention, which is off, so f16 stands."))
    elif cache_type != "f16":
        words += ["--cache-type-k", cache_type, "--cache-type-v", cache_type]
    if "num_keep" not in parameters:
        notes.append(
            info("To drop old tokens from a full context, as Ollama does, set kv_cache.overflow: shift.")
        )
    return words


def _parameters(parameters: dict[str, str]) -> list[str]:
    words = ["--load-mode", "none"] if truth(parameters.pop("use_mmap", "")) is False else []
    for name in [name for name in parameters if name in _PARAMETERS]:
        if name in _ZERO_IS_UNSET and parameters[name] == "0":
            del parameters[name]
        elif re.fullmatch(r"-?[0-9.]+(e-?[0-9]+)?", parameters[name]):
            words += _PARAMETERS[name].format(parameters.pop(name)).split()
    return words


def _address(variables: dict[str, str], daemon: Place) -> list[str]:
    """Ollama's image listens on every interface."""
    written = variables.pop("OLLAMA_HOST", "") or ("0.0.0.0" if daemon.container else "127.0.0.1")
    address = written.rpartition("://")[2].partition("/")[0]
    with_port = re.fullmatch(r"(\[.*\]|[^:]*):([^:]+)", address)
    host, port = with_port.groups() if with_port else (address, _PORT)
    return ["--host", host.strip("[]") or "0.0.0.0", "--port", port]


def _left_behind(
    statements: Sequence[Statement], parameters: dict[str, str], variables: dict[str, str]
) -> list[Note]:
    given = dict.fromkeys(each.instruction for each in statements)
    of_memory = [name for name in variables if re.search("CACHE|CTX|CONTEXT|FLASH|GPU|VRAM", name)]
    harmless = [name for name in variables if name not in of_memory]
    harmless += [name for name in given if name in ("LICENSE", "REQUIRES")]
    ignored = [name for name in parameters if _IGNORED.fullmatch(name)]
    notes = [info(f"Ollama ignores these parameters too: {', '.join(ignored)}.")] if ignored else []
    if prompt := ", ".join(name for name in given if name in _OF_THE_PROMPT):
        notes.append(warning(f"The chat template inside the GGUF is used, so these are left out: {prompt}."))
    if lost := [name for name in (*parameters, *of_memory) if name not in ignored]:
        notes.append(warning(f"These settings are not imported: {', '.join(lost)}."))
    if strays := [str(each.line) for each in statements if not each.instruction][:20]:
        notes.append(warning(f"These lines are no instructions, and are skipped: {', '.join(strays)}."))
    for each in statements:
        if "\nPARAMETER " in (each.value or ""):
            notes.append(
                warning(f"The quotes on line {each.line} enclose PARAMETER lines, which set nothing.")
            )
    if harmless:
        notes.append(info(f"These settings are Ollama's own: {', '.join(harmless)}."))
    return notes
