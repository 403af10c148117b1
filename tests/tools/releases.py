"""Add one release of an engine to its flags.json and to the corpus, or take one out."""

import argparse
import gzip
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kvserve.backends import get_backend
from kvserve.backends.contract.arguments import PassedFlag, known_flag
from kvserve.backends.llamacpp.helptext import flags_in
from kvserve.core.engines import ENGINES
from kvserve.core.releases import release

_ROOT = Path(__file__).parents[2]


def output_of(*command):
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise ValueError(f"{command[0]} failed:\n{run.stderr[-2000:]}")
    return run.stdout


def require_release(found, wanted):
    if release(found) != wanted:
        raise ValueError(f"the installed copy is {release(found)}, not {wanted}")


def ask_parser(engine, python, wanted):
    with tempfile.NamedTemporaryFile("r") as dump:
        output_of(python, "-P", Path(__file__).with_name("dump_parser.py"), engine, dump.name)
        text = dump.read()
    require_release(json.loads(text)["version"], wanted)
    return text


def ask_llama_server(_engine, program, _wanted):
    """Its build number counts the commits around the build, so it cannot confirm the release."""
    return output_of(program, "--help")


def ask_llama_package(_engine, python, wanted):
    require_release(output_of(python, "-c", "import llama_cpp; print(llama_cpp.__version__)"), wanted)
    return output_of(python, "-m", "llama_cpp.server", "--help")


def parser_flags(text):
    for flag in json.loads(text)["flags"]:
        if flag["status"] != "removed":
            yield (flag["flag"], *flag["aliases"], str(1 if flag["nargs"] is None else flag["nargs"]))


def parser_values(text):
    return {(flag["flag"], value) for flag in json.loads(text)["flags"] for value in flag["values"] or ()}


def llama_server_flags(text):
    return [(*flag.names, flag.arity) for flag in flags_in(text)]


def llama_package_flags(text):
    for name, values in re.findall(r"(?m)^  (--\w+)(.*)", text):
        yield name, "*" if values.startswith(" [") else "1"


class Source(NamedTuple):
    dump: str
    """Its name in the engine's folder of the corpus, with * for the release."""
    ask: Callable
    read: Callable
    pin: str
    values: Callable = lambda _text: set()

    def entries(self, text):
        return {" ".join(flag) for flag in self.read(text)}


SOURCES = {
    "vllm": Source(
        "flags-*.json", ask_parser, parser_flags, ".ci/requirements/vllm-parser.no-deps.txt", parser_values
    ),
    "sglang": Source(
        "flags-*.json", ask_parser, parser_flags, ".ci/requirements/sglang-*.no-deps.txt", parser_values
    ),
    "llamacpp": Source("recordings/help/*.txt", ask_llama_server, llama_server_flags, ".ci/install"),
    "llamacpp-python": Source(
        "recordings/help/*.txt", ask_llama_package, llama_package_flags, ".ci/install and .ci/run"
    ),
}


def catalogue_path(root, engine):
    return root / "kvserve/backends" / ENGINES[engine].package / "flags.json"


def stored_dumps(root, engine):
    pattern = SOURCES[engine].dump + ".gz"
    before, after = Path(pattern).name.split("*")
    paths = (root / "tests/corpus" / engine).glob(pattern)
    return {release(path.name.removeprefix(before).removesuffix(after)): path for path in paths}


def read_dump(path):
    return (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()


def read_catalogue(path):
    """For each release, its entries: a flag's names and its arity."""
    stored = json.loads(path.read_text())
    return {
        release(name): {entry for entry, marks in stored["flags"].items() if marks[at] == "x"}
        for at, name in enumerate(stored["releases"])
    }


def marked_values(root, engine, order):
    dumps, grouped = stored_dumps(root, engine), {}
    taken = [SOURCES[engine].values(read_dump(dumps[each])) for each in order]
    for flag, value in sorted(set().union(*taken)):
        marks = "".join(".x"[(flag, value) in each] for each in taken)
        grouped.setdefault(flag, {}).setdefault(marks, []).append(value)
    return {flag: {marks: " ".join(words) for marks, words in each.items()} for flag, each in grouped.items()}


def write_catalogue(root, engine, entries):
    path, order = catalogue_path(root, engine), sorted(entries)
    marks = {
        entry: "".join(".x"[entry in entries[each]] for each in order)
        for entry in sorted(set().union(*entries.values()))
    }
    content = json.loads(path.read_text()) | {"releases": list(map(str, order)), "flags": marks}
    content["values"] = marked_values(root, engine, order)
    path.write_text(json.dumps(content, indent=0) + "\n")


def names(entries):
    return {name for entry in entries for name in known_flag(entry.split()).names}


def add(root, engine, typed, installed=None, dump=None):
    source, wanted = SOURCES[engine], release(typed.removesuffix("-dev"))
    text = source.ask(engine, installed, wanted) if installed else read_dump(dump)
    if not (found := source.entries(text)):
        raise ValueError(f"{installed or dump} lists no flags of {engine}")
    stored = stored_dumps(root, engine).get(wanted)
    old = read_dump(stored) if stored else None
    # The defaults in a dump vary with the machine, so one with the same flags stays.
    if not old or (source.entries(old), source.values(old)) != (found, source.values(text)):
        stored = stored or root / "tests/corpus" / engine / f"{source.dump.replace('*', typed)}.gz"
        stored.write_bytes(gzip.compress(text.encode(), mtime=0))
    entries = read_catalogue(catalogue_path(root, engine))
    is_known = entries.get(wanted) == found
    write_catalogue(root, engine, entries | {wanted: found})
    print(f"{engine} {wanted}: {len(found)} flags{', as already recorded' if is_known else ''}.")
    earlier = max((each for each in entries if each < wanted), default=None)
    gone = set() if is_known or not earlier else names(entries[earlier]) - names(found)
    backend, flags = get_backend(engine), [known_flag(entry.split()) for entry in sorted(found)]
    new = [flag.names[0] for flag in flags if not backend.effect(PassedFlag(flag.names[0], (), (), flag))]
    if new:
        yield f"Classify in effects.toml: {' '.join(new)}"
    if gone:
        yield f"Gone since {earlier}; close any row of flags.py that writes one: {' '.join(sorted(gone))}"
    if wanted > backend.newest:
        yield f"Raise NEWEST in history.py from {backend.newest} to {wanted}, and name what changed there"
        yield f"Pin {wanted} in {source.pin}"
    if not is_known:
        yield "Run `python -m tests.golden diff`, then `record`, and `python -m tests.tools.make_docs`"


def remove(root, engine, typed):
    wanted, entries = release(typed), read_catalogue(catalogue_path(root, engine))
    if wanted not in entries:
        raise ValueError(f"{engine} has no release {typed}; it has {', '.join(map(str, entries))}")
    orphans = names(entries.pop(wanted)) - names(set().union(*entries.values()))
    write_catalogue(root, engine, entries)
    if stored := stored_dumps(root, engine).get(wanted):
        stored.unlink()
    print(f"{engine} {wanted} is taken out.")
    if orphans:
        yield f"Delete from effects.toml and flags.py what no release has now: {' '.join(sorted(orphans))}"
    backend = get_backend(engine)
    for name, end in (("OLDEST", backend.oldest), ("NEWEST", backend.newest)):
        if wanted == end:
            yield f"Move {name} in history.py, which is {end}"
    yield "Run `python -m tests.golden diff`, then `record`, and `python -m tests.tools.make_docs`"


def main(words=None, root=_ROOT):
    parser = argparse.ArgumentParser(prog="python -m tests.tools.releases", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run in (add, remove):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        command.add_argument("engine", choices=SOURCES)
        command.add_argument("typed", metavar="release", help="such as 0.36.0 or b9300")
    origin = commands.choices["add"].add_mutually_exclusive_group(required=True)
    origin.add_argument("--installed", metavar="PROGRAM", help="llama-server, or another engine's Python")
    origin.add_argument("--dump", type=Path, metavar="FILE", help="a dump as in the corpus, gzipped or not")
    options = vars(parser.parse_args(words))
    try:
        left = list(options.pop("run")(root, **options))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print("Left to do by hand:" if left else "Nothing is left to do.", *left, sep="\n- ")


if __name__ == "__main__":
    main()
