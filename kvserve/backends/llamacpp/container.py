"""llama.cpp's server images (1.0.0: .devops/ and .github/workflows/docker.yml)."""

from kvserve.backends.contract.container import Images, Variant
from kvserve.backends.llamacpp.flags import health_path

IMAGES = Images(
    variants={
        "nvidia": Variant("ghcr.io/ggml-org/llama.cpp:server-cuda-{}"),
        "amd": Variant("ghcr.io/ggml-org/llama.cpp:server-rocm-{}"),
        "gfx950": Variant(
            "ghcr.io/ggml-org/llama.cpp:server-rocm-{}",
            caveat="It has no kernels for gfx950; build your own.",
        ),
        "intel": Variant("ghcr.io/ggml-org/llama.cpp:server-intel-{}"),
        "cpu": Variant("ghcr.io/ggml-org/llama.cpp:server-{}"),
    },
    command=("/app/llama-server",),
    probe_path=health_path,
    metrics_path=lambda request: health_path(request).removesuffix("health") + "metrics",
    has_python=False,
    # Older builds download into llama.cpp/ below it, newer ones into huggingface/.
    cache_folder="/root/.cache",
    tags={"v1.0.0": "v1.0.0-b12359-b1b770d"},
    build_caveat="Only one build a day gets an image, so this tag may not exist.",
)
