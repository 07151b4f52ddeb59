"""The `freeride` command."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from freeride import __version__
from freeride.cli import alone, doctor, launch, node_commands, profile, report, simulate, submit, task_commands, top
from freeride.cli.output import plain
from freeride.errors import FreeRideError

app = typer.Typer(
    help="Lends the idle time of pipeline-parallel training to other GPU work. Try `freeride demo`.",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print(f"freeride {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(node_commands.demo)
app.command()(node_commands.agents)
app.command(context_settings={"allow_interspersed_args": False})(launch.launch)
app.command(cls=submit.SubmitCommand, context_settings={"allow_interspersed_args": False})(submit.submit)
app.command()(task_commands.status)
app.command()(task_commands.wait)
app.command()(task_commands.logs)
app.command()(task_commands.cancel)
app.command()(task_commands.retry)
app.command()(task_commands.prune)
app.command()(node_commands.pause)
app.command()(node_commands.resume)
app.command(cls=alone.RunCommand)(alone.run)
app.command(context_settings={"allow_interspersed_args": False})(profile.profile)
app.command()(doctor.doctor)
app.command()(top.top)
app.command()(report.report)
app.command()(simulate.simulate)

# Typer exports only this subclass, and its versions differ in where the base lives.
_UsageError: Any = typer.BadParameter.__base__


def main(arguments: Sequence[str] | None = None) -> None:
    gc.freeze()  # collecting the imports at exit would take an eighth of a command's time
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        sys.exit(app(arguments, prog_name="freeride", standalone_mode=False))
    except (FreeRideError, TimeoutError) as error:
        _fail(str(error), 1)
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "freeride"
        _fail(f"{error.format_message().rstrip('.')}; see `{command} --help`", 2)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except BrokenPipeError:
        os._exit(141)


def _fail(message: str, exit_code: int) -> None:
    print(f"freeride: {plain(message)}", file=sys.stderr)
    sys.exit(exit_code)
