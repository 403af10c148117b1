"""vLLM's images (its docker/Dockerfile and docs/deployment/docker.md)."""

from kvserve.backends.contract.container import Images, Variant
from kvserve.backends.vllm.choices import offload_bytes
from kvserve.core.releases import Releases
from kvserve.core.units import GIB

IMAGES = Images(
    variants={
        "nvidia": Variant("vllm/vllm-openai:{}"),
        "amd": Variant("vllm/vllm-openai-rocm:{}", Releases(since="0.14")),
        "cpu": Variant("vllm/vllm-openai-cpu:{}", Releases(since="0.16")),
    },
    command=("vllm", "serve"),
    # The workers talk through /dev/shm, and newer releases keep the offloaded cache there too.
    shared_memory=lambda request: 16 * GIB + offload_bytes(request),
)
