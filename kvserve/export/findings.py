"""What only an export can find."""

from kvserve.core.findings import Rule, Severity

GPU_ASSUMED = Rule(
    "export-gpu-assumed",
    Severity.WARNING,
    "The export's GPU is not known",
    "This machine has no GPU that a container could use, and the profile does not ask for the CPU. The "
    "export asks for NVIDIA GPUs, but neither their kernels nor their memory could be checked.",
    unknown=True,
)
NO_IMAGE = Rule(
    "export-no-image",
    Severity.ERROR,
    "No official image fits",
    "The engine's makers publish no image of this release for this hardware, or none whose tag follows "
    "from the release. `--image` names one.",
)
IMAGE_CAVEAT = Rule(
    "export-image-caveat",
    Severity.WARNING,
    "The official image may not serve",
    "kvserve derives the tag from the release, and asks no registry whether it exists.",
)
IMAGE_RELEASE = Rule(
    "export-image-release",
    Severity.WARNING,
    "The image may hold another release",
    "Flags and rules differ between releases. kvserve reads the release from the tag of an official "
    "image; for any other image, `--engine-version` tells it.",
    unknown=True,
)
IMAGE_CANNOT_DOWNLOAD = Rule(
    "export-image-cannot-download",
    Severity.ERROR,
    "The image cannot download the model",
    "In a container the engine fetches its own weights, and this image has no client for the hub.",
    "llama-cpp-python 0.3.38 docker/simple/Dockerfile",
)
LOCAL_FILES = Rule(
    "export-local-files",
    Severity.INFO,
    "Local files are mounted",
    "The export mounts them read-only from the same path on the machine that runs the container. In a "
    "cluster that is every node on which a pod may land, so there it is a warning.",
)
NEEDS_CONVERTED = Rule(
    "export-needs-converted",
    Severity.WARNING,
    "The container needs the converted GGUF",
    "The engine's image holds no kvserve, so it cannot convert a checkpoint. The export mounts the file "
    "that `kvserve up` writes into the cache, and the container does not start without it.",
)
NOT_IN_STORE = Rule(
    "export-model-not-in-store",
    Severity.ERROR,
    "The path of a model from Ollama is not known",
    "The engine takes a file, and only `kvserve up` looks up a name in Ollama's store. So an export can "
    "name the file only if this machine's store has the model.",
)
PATH_NOT_MOUNTED = Rule(
    "export-path-not-mounted",
    Severity.WARNING,
    "A path does not exist in the container",
    "A file that `args` names by its whole path is mounted read-only. A folder, a relative path or a "
    "path in `env` is not, since kvserve cannot tell whether the engine reads or writes there.",
)
SETTING_DROPPED = Rule(
    "export-setting-dropped",
    Severity.WARNING,
    "The export cannot carry a setting",
    "An image has its own copy of the engine. Kubernetes picks the GPUs, and always restarts a pod.",
)
HOST_NOT_AN_ADDRESS = Rule(
    "export-host-name",
    Severity.ERROR,
    "Docker publishes on addresses, not names",
    "The container's port is published on `server.host`, which must then be an IP address or localhost.",
)
NODE_NOT_NAMED = Rule(
    "export-node-not-named",
    Severity.WARNING,
    "The command lacks its node's place",
    "With `parallel.nodes` above 1, each machine's command needs its rank and the address of rank 0.",
)
SECRET_REFERENCED = Rule(
    "export-secret-referenced",
    Severity.WARNING,
    "A secret in env is left out",
    "An export never holds a secret. A variable that is one by its name, or that holds a token or a URL with "
    "a password, is passed by reference, and must be set where the export runs.",
)
SECRET_EXPOSED = Rule(
    "export-secret-exposed",
    Severity.ERROR,
    "The export would expose a secret",
    "Arguments show in the process list, and every user can read a unit. Name the API key's variable in "
    "`server.api_key_env`; HF_TOKEN is always passed on. With `--force`, a command reads its secret "
    "arguments from variables; a unit is never written with a secret.",
)
