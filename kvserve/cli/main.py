"""The `kvserve` command. Each command's module imports what it needs when it runs."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from kvserve import __version__
from kvserve.core.errors import KvserveError

# In the order of the help text. Each is a module here with a function `run`.
COMMANDS = (
    "up",
    "check",
    "render",
    "schema",
)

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
    from kvserve.cli.output import report_error

    asked = [name for name in COMMANDS if sys.argv[1:2] == [name]]
    for name in asked or COMMANDS:
        module = import_module(f"kvserve.cli.{'import_' if name == 'import' else name}")
        app.command(name)(module.run)
    try:
        app(prog_name="kvserve")
    except KvserveError as error:
        report_error(error, as_json="--json" in sys.argv)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
