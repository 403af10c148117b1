"""Write each engine's flags.json from dumps of its real parser or its `--help`.

usage: python -m tests.tools.make_flag_catalogues ENGINES_FOLDER
"""

import json
import re
import sys
from pathlib import Path

import kvserve.backends
from kvserve.backends.llamacpp.helptext import flags_in
from kvserve.core.releases import release


def dumped_flags(path):
    dump = json.loads(path.read_text())
    for flag in dump["flags"] if isinstance(dump, dict) else dump:
        if flag["flag"].startswith("-") and flag.get("status") != "removed":
            arity = flag.get("nargs") if flag.get("nargs") is not None else int(flag.get("takes_value", True))
            yield (flag["flag"], *(flag.get("aliases") or ()), str(arity))


def helped_flags(path):
    return [(*flag.names, flag.arity) for flag in flags_in(path.read_text())]


def argparse_help_flags(path):
    for name, values in re.findall(r"(?m)^  (--\w+)(.*)", path.read_text()):
        yield name, "*" if values.startswith(" [") else "1"


def catalogues(engines):
    def dumps(engine):
        paths = (engines / engine).glob("flags-*.json")
        return {path.stem.removeprefix("flags-"): dumped_flags(path) for path in paths}

    helps = (engines / "llamacpp/recordings/help").glob("*.txt")
    python_help = engines / "llamacpp-python/recordings/lcp-help.txt"
    return {
        "vllm": catalogue(dumps("vllm")),
        "sglang": catalogue(dumps("sglang")),
        "llamacpp": catalogue({p.stem.removesuffix("-dev"): helped_flags(p) for p in helps}, argparse=False),
        "llamacpp_python": catalogue({"0.3.38": argparse_help_flags(python_help)}),
    }


def catalogue(flags_by_release, argparse=True):
    names = sorted(flags_by_release, key=release)
    present = [{" ".join(flag) for flag in flags_by_release[name]} for name in names]
    marks = {flag: "".join(".x"[flag in each] for each in present) for flag in sorted(set().union(*present))}
    return {"releases": [str(release(name)) for name in names], "argparse": argparse, "flags": marks}


if __name__ == "__main__":
    for package, content in catalogues(Path(sys.argv[1])).items():
        target = Path(kvserve.backends.__file__).with_name(package) / "flags.json"
        target.write_text(json.dumps(content, indent=0) + "\n")
