"""`freeride submit`."""

import fcntl
import itertools
import os
import re
import stat
import sys
import termios
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from freeride.cli import output
from freeride.cli.task_commands import Address, complete_id, note_if_no_agent
from freeride.client import Client, submission
from freeride.errors import FreeRideError

# After one of these, a dash is standard output.
_OUTPUT_OPTION = re.compile(r"-\w*[oO]|--out[\w-]*")


class SubmitCommand(TyperCommand):
    """Notes whether `--` came before the task, which the parser itself forgets."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        before = given[: len(given) - len(ctx.params["words"] or ())]
        ctx.meta["is_command"] = before[-1:] == ["--"]
        return rest


def submit(
    ctx: typer.Context,
    words: Annotated[list[str], typer.Argument(metavar="TASK [ARGUMENTS] | -- COMMAND")],
    name: Annotated[str | None, typer.Option(help="Shown in status, and usable as its id.")] = None,
    device: Annotated[str | None, typer.Option(help="Run only here: a GPU's number or UUID, or cpu:N.")] = None,
    priority: Annotated[int, typer.Option(help="Higher goes first, and preempts.")] = 0,
    gpu_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Its cap, CUDA context included.")] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Its cap, for all its processes.")] = None,
    after: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Once it is done; repeatable.", autocompletion=complete_id),
    ] = None,
    key: Annotated[str | None, typer.Option(help="A second submit with this key returns the first id.")] = None,
    retries: Annotated[int | None, typer.Option(help="After any failure. By default 3, after a crash only.")] = None,
    time_limit: Annotated[str | None, typer.Option(metavar="TIME", help="Of time granted: 90s, 10m, 2h.")] = None,
    shards: Annotated[int, typer.Option(metavar="N", help="Split its input N ways, to use several devices.")] = 1,
    each: Annotated[
        str | None,
        typer.Option(metavar="GLOB", help="A task for each path that matches, now or later, as {}."),
    ] = None,
    settle: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long a path must stay unchanged first. By default 10s.")
    ] = None,
    latest: Annotated[bool, typer.Option("--latest", help="Of the paths that wait, run only the newest.")] = False,
    no_gate: Annotated[bool, typer.Option("--no-gate", help="Hold it by signals alone.")] = False,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a variable; repeatable.")] = None,
    address: Address = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Queue a side task and print its id. TASK is a built-in name or file.py:function.

    \b
    Examples:
      freeride submit pagerank edges.txt --out ranks.csv
      freeride submit --gpu-memory 8G -- python finetune.py
      freeride submit --each 'ckpt/step-*' -- python eval.py {}
    """
    variables = {}
    for assignment in env or []:
        variable, equals, value = assignment.partition("=")
        if not equals:
            raise FreeRideError(f"--env takes NAME=VALUE, not {assignment!r}")
        variables[variable] = value
    input_note = _check_standard_input(words)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        task_id = Client(address).submit(
            *([words] if ctx.meta["is_command"] else words),
            name=name,
            device=device,
            priority=priority,
            gate=not no_gate,
            env=variables,
            gpu_memory=gpu_memory,
            host_memory=host_memory,
            after=after or (),
            key=key,
            retries=retries,
            time_limit=time_limit,
            shards=shards,
            each=each,
            settle=settle,
            latest=latest,
        )
    for warning in caught:
        print(output.plain(f"freeride: {warning.message}"), file=sys.stderr)
    if input_note:
        print(f"freeride: {input_note}", file=sys.stderr)
    note_if_no_agent(address)
    if as_json:
        output.print_json({"id": task_id})
    else:
        print(task_id)


def _check_standard_input(words: list[str]) -> str | None:
    """Refuses input that is plainly meant for the task. Returns a warning for input that may be.

    It reads nothing, since a `while read` loop around the command has its own input there.
    """
    if sys.stdin is None or stat.S_ISCHR(os.fstat(0).st_mode):  # a terminal, or /dev/null
        return None
    unread_bytes = int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)
    has_dash = any(word == "-" and not _OUTPUT_OPTION.fullmatch(before) for before, word in itertools.pairwise(words))
    message = f"standard input does not reach the task: {submission.SAVE_IT}; if the task needs none, add </dev/null"
    if unread_bytes and has_dash:
        raise FreeRideError(message)
    return message if unread_bytes or has_dash else None
