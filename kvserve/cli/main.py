"""The `kvserve` command. Each command's module imports what it needs when it runs."""

import gc
import sys
from contextlib import suppress
from importlib import import_module
from keyword import iskeyword
from typing import Annotated

import typer

from kvserve import __version__
from kvserve.cli.output import report_error
from kvserve.cli.streams import prepare_streams
from kvserve.core.errors import KvserveError, UsageError
from kvserve.core.storage import explain_os_error

# In the order of the help text. Each is a module here whose `run` is a function, or a group of commands.
COMMANDS = (
    *("init", "check", "plan", "up", "status", "logs", "health", "down"),
    *("render", "import", "compare", "tune", "engines", "models", "explain", "schema"),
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
    # httpx would load its own command line, and rich with it. It does without if this import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    prepare_streams()
    try:
        _run(sys.argv[1:])
    except KvserveError as error:
        with suppress(UsageError, BrokenPipeError):
            report_error(error, as_json="--json" in sys.argv)
            sys.stdout.flush()
        sys.exit(error.exit_code)
    finally:
        gc.freeze()


def _run(arguments: list[str]) -> None:
    """Whatever the surroundings refuse, and no command has explained better, ends as an error of ours."""
    try:
        _dispatch(arguments)
    except BrokenPipeError:
        pass
    except OSError as error:
        raise UsageError(explain_os_error(error)) from error
    except UnicodeEncodeError as error:
        text = error.object[error.start : error.end]
        raise UsageError(
            f"{text!a} cannot be written in {error.encoding}; correct it, or the locale"
        ) from error
    finally:
        # A reader that has seen enough, as `head` has, leaves the exit code as it is.
        with suppress(BrokenPipeError):
            sys.stdout.flush()


def _dispatch(arguments: list[str]) -> None:
    asked = [name for name in COMMANDS if arguments[:1] == [name]]
    commands = {
        name: import_module(f"kvserve.cli.{name}{'_' * iskeyword(name)}").run for name in asked or COMMANDS
    }
    for name, run in commands.items():
        if isinstance(run, typer.Typer):
            app.add_typer(run, name=name)
        else:
            # A help text that is given is wrapped in the list of commands, and not cut short.
            app.command(name, short_help=(run.__doc__ or "").partition(". ")[0].rstrip(".") + ".")(run)
    app(prog_name="kvserve")
