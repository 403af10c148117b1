"""llama-cpp-python's one image (0.3.38: docker/simple/Dockerfile), which is a CPU build."""

from kvserve.backends.contract.container import Images, Variant

IMAGES = Images(
    variants={"cpu": Variant("ghcr.io/abetlen/llama-cpp-python:{}")},
    command=("python3", "-m", "llama_cpp.server"),
    # There is no health route, and /v1/models cuts a stream in progress.
    probe_path=lambda _: "/openapi.json",
    metrics_path=lambda _: None,
    # The image lacks huggingface_hub.
    can_download=False,
    variables=frozenset({"HOST", "PORT"}),
)
