"""The `kvserve` command. Each command's module imports what it needs when it runs."""

import gc
import io
import os
import sys
from importlib import import_module
from keyword import iskeyword
from typing import Annotated

import typer

from kvserve import __version__
from kvserve.cli.output import report_error
from kvserve.core.errors import KvserveError

# In the order of the help text. Each is a module here with a function `run`.
COMMANDS = (
    *("init", "check", "plan", "up", "status", "logs", "health", "down"),
    *("render", "import", "compare", "explain", "schema"),
)

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(
    help="Write KV-cache settings once; check, launch, verify and supervise vLLM, SGLang or llama.cpp.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvserve {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Imports are most of a command's time, and they make no garbage worth collecting.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        _dispatch(sys.argv[1:])
    except KvserveError as error:
        report_error(error, as_json="--json" in sys.argv)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        gc.freeze()


def _dispatch(arguments: list[str]) -> None:
    asked = [name for name in COMMANDS if arguments[:1] == [name]]
    commands = {
        name: import_module(f"kvserve.cli.{name}{'_' * iskeyword(name)}").run for name in asked or COMMANDS
    }
    if asked == ["health"] and len(arguments) <= 2 and not arguments[-1].startswith("-"):
        # Containers run this every few seconds, and typer loads pydantic to read any argument.
        try:
            commands["health"](*arguments[1:])
        except typer.Exit as end:
            sys.exit(end.exit_code)
        return
    for name, run in commands.items():
        app.command(name)(run)
    app(prog_name="kvserve")
