"""Where an engine looks for a hub model's weights, and which of them it takes."""

import os
from pathlib import Path
from string import Template

from kvserve.core.records import record


@record
class Loading:
    env: tuple[tuple[str, str], ...] = ()
    """What the profile adds to the environment. It may hold secrets."""
    download_dir: str | None = None
    prefers_consolidated: bool = False
    """Mistral's own files are taken where the usual shards are there too."""
    takes_projector: bool = False
    """A GGUF repository's image or audio encoder is loaded along with the model."""
    takes_hub_files: bool = True
    """False where the engine makes its weights up, or gets them in a way of its own."""

    def __repr__(self) -> str:
        return f"Loading({self.cache})"

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, **dict(self.env)}

    @property
    def endpoint(self) -> str:
        return (self.environment.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")

    @property
    def offline_variable(self) -> str | None:
        """The variable that forbids asking the hub, if one does."""
        env = self.environment
        name = "HF_HUB_OFFLINE" if env.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        return name if env.get(name, "").lower() in ("1", "on", "yes", "true") else None

    @property
    def cache(self) -> Path:
        """Found as huggingface_hub does, which is slow to import and reads only our own environment."""
        env = self.environment
        named = self.download_dir or env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
        return self._expanded(named) if named else self._home / "hub"

    @property
    def token(self) -> str:
        env = self.environment
        if token := env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN"):
            return token.strip()
        try:
            return self._expanded(env.get("HF_TOKEN_PATH") or self._home / "token").read_text("utf-8").strip()
        except (OSError, ValueError):
            return ""

    def snapshot(self, repo: str, revision: str) -> Path | None:
        """The folder of what has been downloaded of this revision."""
        folder = self.cache / f"models--{repo.replace('/', '--')}"
        try:
            reference = folder / "refs" / revision
            commit = reference.read_text("utf-8").strip() if reference.is_file() else revision
            return folder / "snapshots" / commit if (folder / "snapshots" / commit).is_dir() else None
        except (OSError, ValueError):
            return None

    @property
    def _home(self) -> Path:
        env = self.environment
        caches = env.get("XDG_CACHE_HOME") or "~/.cache"
        return self._expanded(env.get("HF_HOME") or Path(caches, "huggingface"))

    def _expanded(self, path: str | Path) -> Path:
        text = Template(str(path)).safe_substitute(self.environment)
        if (home := dict(self.env).get("HOME")) and text.startswith("~/"):
            return Path(home, text[2:])
        return Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises where there is no home)


USUAL_LOADING = Loading()
