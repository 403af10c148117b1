"""The settings that an engine is going to run with, after every choice and substitution."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    context: int
    """Tokens that one request gets."""
    concurrency: int
    k: str
    v: str
    """Exact cache types, under the names of `core.names`."""
    flash_attention: bool | None
    prefix_caching: bool
    attention_backend: str | None = None
    block_size: int | None = None
    offload_bytes: int | None = 0
    """Host RAM for reusable prefixes. None: a passed flag decides."""
    gpu_layers: int | str | None = None
    cpu_experts: int | str | None = None
    """A number of layers or `all`, on the engines that place layers."""
    speculation: str | None = None
    """The method, as the profile names it."""
    adapters: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Settings: {self.concurrency} x {self.context} tokens, K {self.k}, V {self.v}>"
