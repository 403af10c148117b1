"""Read the engines' own lists of model architectures.

usage: python -m tests.tools.architectures count vllm PACKAGE      how many of its text models are sized
       python -m tests.tools.architectures count llamacpp SOURCE
       python -m tests.tools.architectures add ENGINE RELEASE PACKAGE     note which ones a release loads

PACKAGE is a wheel of vLLM or SGLang, or the site-packages that holds one.
SOURCE is llama.cpp's source folder.
"""

import ast
import json
import re
import sys
import zipfile
from pathlib import Path

from kvserve.backends import get_backend
from kvserve.core.releases import release
from kvserve.model.config import describe_config
from kvserve.model.gguf import ARCHITECTURES
from kvserve.planning.architectures import FILE
from tests import corpus

# Encoders, speech models and draft heads: llama-server generates no text with them alone.
_NO_TEXT_MODEL = re.compile(r"bert|embed(?!ded)|encoder|tts|assistant")
_OTHERS = {"clip", "dflash", "eagle3", "kokoro", "moshi", "tiny-voca", "wavtokenizer-dec", "zonos3"}


def _opened(package):
    return zipfile.Path(package) if package.endswith(".whl") else Path(package)


def _vllm_tables(package):
    tree = ast.parse((_opened(package) / "vllm/model_executor/models/registry.py").read_text())
    assigned = (
        node for node in tree.body if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)
    )
    return {
        node.targets[0].id: {
            key.value: ast.unparse(value)
            for key, value in zip(node.value.keys, node.value.values, strict=True)
            if key
        }
        for node in assigned
    }


def vllm_text_models(package):
    tables = _vllm_tables(package)
    through_transformers = tables["_TRANSFORMERS_SUPPORTED_MODELS"].items()
    return [
        *tables["_TEXT_GENERATION_MODELS"],
        *(name for name, code in through_transformers if re.search("'Transformers(MoE)?ForCausalLM", code)),
    ]


def llamacpp_text_models(source):
    names = re.findall(r'\{ LLM_ARCH_\w+, +"([\w.-]+)"', Path(source, "src/llama-arch.cpp").read_text())
    return [name for name in names if name not in _OTHERS and not _NO_TEXT_MODEL.search(name)]


def sized_on_vllm():
    """Those for which the corpus has a config and vLLM's own figure. A test holds kvserve to that figure."""
    models = (describe_config(row["config"]) for row in corpus.recorded_rows("vllm/architectures.jsonl"))
    return {model.architecture for model in models if model.layers}


def count(engine, path):
    if engine == "vllm":
        listed, sized = vllm_text_models(path), sized_on_vllm()
    else:
        listed, sized = llamacpp_text_models(path), set(ARCHITECTURES)
    missing = [name for name in listed if name not in sized]
    return f"{len(listed) - len(missing)} of {len(listed)} are sized. These are not: {', '.join(missing)}"


def _entry_classes(folder):
    for path in folder.iterdir():
        if path.is_dir():
            yield from _entry_classes(path)
        elif path.name.endswith(".py"):
            text = path.read_text()
            for names in re.findall(r"(?m)^\s*EntryClass(?: \+?= |\.\w+\()(\[[^\]]*\]|\w+)", text):
                yield from re.findall(r"\b[A-Z]\w+", re.sub("#.*", "", names))


def loaded_by(engine, package):
    if engine == "sglang":
        # Its own config classes pass a few architectures off as others.
        configs = (path for path in (_opened(package) / "sglang/srt/configs").iterdir() if path.is_file())
        renamed = (re.findall(r'"(\w+)" in kwargs\["architectures"\]', path.read_text()) for path in configs)
        return set(_entry_classes(_opened(package) / "sglang/srt/models")).union(*renamed)
    tables = _vllm_tables(package).items()
    return {name for table, names in tables if not re.search("PREVIOUSLY|OOT", table) for name in names}


def add(engine, version, package):
    path = get_backend(engine).folder / FILE
    history = json.loads(path.read_text())
    history["releases"] = sorted({*history["releases"], version}, key=release)
    for name in loaded_by(engine, package):
        known = sorted([*history["architectures"].get(name, ()), version], key=release)
        history["architectures"][name] = [known[0], known[-1]]
    text = json.dumps(history, sort_keys=True)
    path.write_text(text.replace("], ", "],\n") + "\n")


def main():
    match sys.argv[1:]:
        case ["count", "vllm" | "llamacpp" as engine, path]:
            print(count(engine, path))
        case ["add", "vllm" | "sglang" as engine, version, package]:
            add(engine, version, package)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
