"""vLLM's images (its docker/Dockerfile and docs/deployment/docker.md)."""

from kvserve.backends.contract.container import Images, Variant
from kvserve.backends.vllm import history
from kvserve.backends.vllm.prefixes import offload_bytes
from kvserve.core.units import GIB

IMAGES = Images(
    variants={
        "nvidia": Variant("vllm/vllm-openai:{}"),
        "amd": Variant("vllm/vllm-openai-rocm:{}", history.ROCM_IMAGE),
        "cpu": Variant("vllm/vllm-openai-cpu:{}", history.CPU_IMAGE),
    },
    command=("vllm", "serve"),
    # The workers talk through /dev/shm, and newer releases keep the offloaded cache there too.
    shared_memory=lambda request: 16 * GIB + offload_bytes(request),
)
