"""The local files that a plan names, and where a container sees them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kvserve.core.findings import Finding
from kvserve.export import findings
from kvserve.planning.passed_args import args_key
from kvserve.planning.plan import Plan

_MODELS = "/models"
_SCALES = "/scales"


@dataclass(frozen=True)
class Mount:
    """Always read-only."""

    source: str
    target: str
    is_file: bool


def with_mounts(plan: Plan) -> tuple[Plan, tuple[Mount, ...]]:
    """The plan with the container's paths, and the mounts that provide them."""
    mounts: list[Mount] = []
    if plan.decision.request.source.is_local:
        path, mounts = _model_mounts(plan)
        plan = plan.with_weights_at(path)
    # Under their own paths, so that a flag in args that names one stays right.
    local = [known.source for known in plan.decision.request.companions.values() if known.source.is_local]
    for source in local:
        paths = source.files if source.is_gguf and source.files else (source.text,)
        mounts += [Mount(path, path, is_file=source.is_gguf) for path in paths]
    request = plan.decision.request
    cache = request.options.kv_cache
    if (
        cache.scales.startswith("/")
        and cache.scales in plan.launch.argv
        and cache.scales not in request.options.args
    ):
        mounts.append(Mount(cache.scales, f"{_SCALES}/{Path(cache.scales).name}", is_file=True))
        cache = replace(cache, scales=mounts[-1].target)
        request = replace(request, options=replace(request.options, kv_cache=cache))
        plan = replace(plan, decision=plan.decision.with_request(request))
    mounts += [Mount(path, path, is_file=True) for path in _passed_values(plan) if _is_whole_file(path)]
    return plan, tuple(dict.fromkeys(mounts))


def review_paths(plan: Plan) -> Iterator[Finding]:
    if (conversion := plan.facts.conversion) and not conversion.obstacle:
        state = "has written" if conversion.target.exists() else "has yet to write"
        yield findings.NEEDS_CONVERTED.found(
            f"The container mounts {conversion.target}, which `kvserve up` {state}.",
            field="model.gguf",
            fix="Run `kvserve up` once and copy that file to the target, or name a GGUF as model.gguf.",
        )
    mounted = {known.source.text for known in plan.decision.request.companions.values()}
    for value in dict.fromkeys(each for each in _passed_values(plan) if each not in mounted):
        # A bare word such as `auto` is a path only if a file has that name.
        looks_like_path = value.startswith(("./", "../", "~/")) or (value.startswith("/") and _exists(value))
        if (looks_like_path or os.path.isfile(value)) and not _is_whole_file(value):  # noqa: PTH113
            yield findings.PATH_NOT_MOUNTED.found(
                f"args name {value}, which is not mounted.",
                field=args_key(plan.backend),
                fix="Name a file by its whole path, or add a mount to the export.",
            )
    for name, value in plan.decision.options.env.items():
        if value.startswith("/") and _exists(value):
            yield findings.PATH_NOT_MOUNTED.found(
                f"{name} names {value}, which is not mounted.",
                field=f"backends.{plan.backend.name}.env",
                fix="Remove the variable, or add a mount to the export.",
            )


def _model_mounts(plan: Plan) -> tuple[str, list[Mount]]:
    source = plan.decision.request.source
    path = Path(source.text)
    if plan.facts.conversion or (source.is_gguf and (source.files or path.suffix.lower() == ".gguf")):
        is_listed = source.files and not plan.facts.conversion and Path(source.files[0]).is_absolute()
        parts = source.files if is_listed else (source.text,)
        mounts = [Mount(part, f"{_MODELS}/{Path(part).name}", is_file=True) for part in parts]
        return mounts[0].target, mounts
    inside = f"{_MODELS}/{path.name or 'model'}"
    entries = []
    with suppress(OSError):
        entries = sorted(path.iterdir())
    if not any(entry.is_symlink() for entry in entries):
        return inside, [Mount(source.text, inside, is_file=False)]
    # The files of the hub's cache are links that lead out of their folder, and would dangle inside.
    linked = [entry for entry in entries if entry.exists()]
    return inside, [Mount(str(entry), f"{inside}/{entry.name}", entry.is_file()) for entry in linked]


def _passed_values(plan: Plan) -> list[str]:
    return [value for flag in plan.decision.request.passed for value in flag.values]


def _is_whole_file(value: str) -> bool:
    return value.startswith("/") and os.path.isfile(value)  # noqa: PTH113 (Path raises on a long name)


def _exists(value: str) -> bool:
    return os.path.exists(value)  # noqa: PTH110 (Path raises on a long name)
