"""llama-server's slot files. It loads any file of the right shape, whichever model wrote it."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvserve.backends.contract.monitor import Ask

# Every other flag counts, --ctx-size too: some models choose their RoPE factors by it.
_NO_BEARING = ("--host", "--port", "--alias", "--api-key", "--cache-ram", "--threads", "--verbosity")
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_SCALE = re.compile(r":-?[\d.]+$")
_OWN_PROMPT_TOKENS = 32
"""kvserve's requests at the start are shorter than this."""


def slots_in(ask: Ask) -> list[dict[str, Any]]:
    slots = ask("/slots").at()
    return [slot for slot in slots if isinstance(slot, dict)] if isinstance(slots, list) else []


def _with_shards(name: str) -> list[Path]:
    if not (shard := _SHARD.fullmatch(name)):
        return [Path(name)]
    return [Path(f"{shard[1]}-{number + 1:05}-of-{shard[2]}.gguf") for number in range(int(shard[2]))]


def _holds_bare_prompt(slot: Mapping[str, Any]) -> bool:
    """A recurrent state cannot step back: once restored, b9222 aborts at the very prompt that it holds."""
    progress = slot.get("next_token") or {}
    decoded: int = (progress[0] if isinstance(progress, list) else progress).get("n_decoded", 0)
    return slot.get("id_task", -1) >= 0 and decoded <= 1


class LlamaSlotFiles:
    def arguments(self, folder: Path) -> Sequence[str]:
        return ("--slot-save-path", str(folder))

    def origin(self, argv: Sequence[str], environment: Mapping[str, str]) -> tuple[list[str], list[Path]]:
        pairs = list(zip(("", *argv), argv, strict=False))
        words = [word for before, word in pairs if before not in _NO_BEARING]
        switches = [
            f"{name}={value}"
            for name, value in sorted(environment.items())
            if name.startswith(("LLAMA_", "GGML_")) and name != "LLAMA_API_KEY"
        ]
        names = {*words, *(_SCALE.sub("", part) for word in words for part in word.split(","))}
        files = [path for name in sorted(names) if name.endswith(".gguf") for path in _with_shards(name)]
        files += [Path(word) for before, word in pairs if before == "--model"]  # Ollama's have no suffix
        for program in filter(None, map(shutil.which, words)):
            folder = Path(program).resolve().parent
            libraries = (*folder.glob("lib*"), *folder.parent.glob("lib*/lib*"))
            files += [
                Path(program),
                *sorted(each for each in libraries if re.search("ggml|llama", each.name)),
            ]
        return [*words, *switches], files

    def loaded(self, ask: Ask) -> tuple[list[str], list[Path]]:
        props = ask("/props")
        return [str(props.at("build_info"))], _with_shards(str(props.at("model_path")))

    def worth_saving(self, ask: Ask, *, is_recurrent: bool) -> list[int] | None:
        """The latest come first, and the busy ones last, since saving one waits for its request."""
        props = ask("/props")
        if props.status != 200 or props.at("is_sleeping"):
            return None
        slots = sorted(
            slots_in(ask), key=lambda slot: (bool(slot.get("is_processing")), -slot.get("id_task", -1))
        )
        if is_recurrent:
            return [slot["id"] for slot in slots if not _holds_bare_prompt(slot)]
        return [slot["id"] for slot in slots] or list(range(props.number_at("total_slots") or 0))

    def save(self, ask: Ask, slot: int, name: str) -> int | None:
        reply = ask(f"/slots/{slot}?action=save", {"filename": name})
        tokens = reply.number_at("n_saved")
        if tokens is not None and tokens < _OWN_PROMPT_TOKENS:
            return 0
        # Older releases report a failed write as a success of no bytes.
        return tokens if reply.number_at("n_written") else None

    def restore(self, ask: Ask, slot: int, name: str) -> int | None:
        """Only into a slot that is unused: before 1.0, it would keep the checkpoints of another prompt."""

        def was_used() -> bool:
            return any(each.get("id") == slot and each.get("id_task", -1) >= 0 for each in slots_in(ask))

        if was_used():
            return 0
        tokens = ask(f"/slots/{slot}?action=restore", {"filename": name}).number_at("n_restored")
        if was_used():
            ask(f"/slots/{slot}?action=erase", {})
            return 0
        return tokens


SLOT_FILES = LlamaSlotFiles()
