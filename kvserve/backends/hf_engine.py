"""What vLLM and SGLang share, as servers of Hugging Face checkpoints."""

import json
import shutil
import sys
from collections.abc import Sequence

from kvserve.backends import python_engine
from kvserve.backends.arguments import PassedFlag
from kvserve.backends.records import Decision, Engine
from kvserve.core.releases import Release


def find_engine(
    command: Sequence[str], distribution: str, module: Sequence[str], newest: Release
) -> Engine | None:
    """`module` follows a bare Python; `serve` follows the engine's own script."""
    program = shutil.which(command[0]) if command else python_engine.find_program(distribution)
    if command and program is None:
        return None
    package = python_engine.find_package(distribution, python_engine.folders_of(program or sys.executable))
    words = (program or sys.executable, *command[1:])
    if python_engine.is_python(words[0]) and len(words) == 1:
        if package is None:
            return None
        words += tuple(module)
    elif "serve" not in words and "-m" not in words:
        words += ("serve",)
    if package is None:
        return Engine(newest, words, is_installed=True, release_is_known=False)
    return Engine(package.release, words, True, accelerator=package.accelerator, cuda=package.cuda)


def write_revision(decision: Decision) -> str | None:
    source = decision.request.source
    return None if source.is_local or source.revision == "main" else source.revision


def write_rope_override(decision: Decision) -> str | None:
    """The override replaces the config's whole RoPE section, so what else it held is repeated."""
    request, scaling = decision.request, decision.options.model.rope_scaling
    if scaling is None:
        return None
    config = request.model.config
    key = "rope_parameters" if "rope_parameters" in config else "rope_scaling"
    earlier = config.get(key)
    rope = (
        {name: value for name, value in earlier.items() if name != "type"}
        if isinstance(earlier, dict)
        else {}
    )
    rope |= {"rope_type": scaling.type, "factor": scaling.factor}
    if "rope_theta" in config:
        rope["rope_theta"] = config["rope_theta"]
    if scaling.type == "yarn" and request.unscaled_context:
        rope["original_max_position_embeddings"] = request.unscaled_context
    override: dict[str, object] = {key: rope}
    return json.dumps({"text_config": override} if request.model.multimodal else override, sort_keys=True)


def read_rope_override(flag: PassedFlag) -> dict[str, object] | None:
    """None where the override holds more than a RoPE scaling that the profile can express."""
    try:
        override = json.loads(flag.value)
    except (ValueError, RecursionError):
        raise ValueError("it takes a JSON object") from None
    if not isinstance(override, dict) or set(override) not in ({"rope_scaling"}, {"rope_parameters"}):
        return None
    (rope,) = override.values()
    known = {"rope_type", "type", "factor", "original_max_position_embeddings"}
    if (
        not isinstance(rope, dict)
        or set(rope) - known
        or rope.get("rope_type", rope.get("type")) not in ("yarn", "linear")
    ):
        return None
    return {
        "type": rope.get("rope_type", rope.get("type")),
        "factor": rope.get("factor"),
        "original_context": rope.get("original_max_position_embeddings"),
    }
