"""Runs in an engine's own Python, for releases.py: write down the actions of its real parser.

usage: python dump_parser.py vllm|sglang FILE
"""

import argparse
import json
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

_VLLM_MODULES = ("common.cli_args", "launchers.cli_args", "openai.cli_args")
_DASHES = str.maketrans("-_", "_-")


def vllm_parser():
    from vllm import platforms

    # The parser's defaults need a platform, and this one needs no driver.
    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cpu.CpuPlatform"
    platforms._current_platform = None
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    root = Path(import_module("vllm.entrypoints").__file__).parent
    name = next(each for each in _VLLM_MODULES if (root / f"{each.replace('.', '/')}.py").exists())
    parser = import_module(f"vllm.entrypoints.{name}").make_arg_parser(FlexibleArgumentParser())
    # It looks these names up only as its API server starts.
    registries = {
        "--tool-call-parser": import_module("vllm.tool_parsers").ToolParserManager,
        "--reasoning-parser": import_module("vllm.reasoning").ReasoningParserManager,
    }
    for flag, registry in registries.items():
        parser._option_string_actions[flag].choices = registry.list_registered()
    return parser


def sglang_parser():
    if not find_spec("torchvision"):
        import_module("transformers")  # It must see that torchvision is absent before the stand-in is there.
        for part in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".io"):
            sys.modules[f"torchvision{part}"] = mock.MagicMock(__spec__=mock.Mock())
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(add_help=False)
    ServerArgs.add_cli_args(parser)
    return parser


def status(action):
    """SGLang keeps a flag that it has dropped, with an action that only raises an error."""
    if getattr(action, "error_message", None):
        return "removed"
    return "deprecated" if "Deprecated" in type(action).__name__ else None


def takes(action, parser, word):
    try:
        parser._check_value(action, parser._get_value(action, word))
    except Exception:
        return False
    return True


def values_of(action, parser):
    """All that it takes: words, and <int> or <float>. None where that is no closed set."""

    def taken(words):
        return {word for word in words if takes(action, parser, word)}

    if action.choices:
        listed = {*map(str, action.choices), "None"}
        respelled = {each for word in listed for each in (word.swapcase(), word.translate(_DASHES))}
        return None if taken(respelled - listed) else sorted(taken(listed))
    return {int: ["<int>"], float: ["<float>"]}.get(action.type)


def described(action, parser):
    # vLLM accepts more spellings than it leaves in `option_strings`, which is what its help shows.
    flag = min(action.option_strings, key=lambda name: not name.startswith("--"))
    spellings = [name for name, each in parser._option_string_actions.items() if each is action]
    return {
        "flag": flag,
        "aliases": [name for name in spellings if name != flag],
        "takes_value": action.nargs != 0,
        "nargs": action.nargs,
        "choices": action.choices and sorted(map(str, action.choices)),
        "values": values_of(action, parser),
        "status": status(action),
    }


def main(engine, target):
    parser = {"vllm": vllm_parser, "sglang": sglang_parser}[engine]()
    flags = [described(action, parser) for action in parser._actions if action.option_strings]
    Path(target).write_text(json.dumps({"version": metadata.version(engine), "flags": flags}, indent=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
