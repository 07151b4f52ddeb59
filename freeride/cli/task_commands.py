"""Commands about side tasks."""

import codecs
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

from freeride.bus import control
from freeride.cli import output
from freeride.client import Client, submission
from freeride.client.connection import Connection
from freeride.client.following import log_chunks
from freeride.client.status import from_the_store
from freeride.cluster import address as cluster_address
from freeride.errors import FreeRideError, NoAgent
from freeride.system.paths import Paths
from freeride.units import parse_duration_s

TaskId = Annotated[str, typer.Argument(metavar="ID")]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The head of a Ray cluster. By default FREERIDE_ADDRESS.")
]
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
    name: Annotated[str | None, typer.Option(help="Shown in status.")] = None,
    device: Annotated[str | None, typer.Option(help="Run only here: a GPU's number or UUID, or cpu:N.")] = None,
    priority: Annotated[int, typer.Option(help="Higher goes first, and preempts.")] = 0,
    gpu_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Its cap, CUDA context included.")] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Its cap, for all its processes.")] = None,
    after: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only once that task is done; repeatable.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="A second submit with this key returns the first id.")] = None,
    retries: Annotated[int | None, typer.Option(help="After any failure. By default 3, after a crash only.")] = None,
    time_limit: Annotated[str | None, typer.Option(metavar="TIME", help="Of time granted: 90s, 10m, 2h.")] = None,
    shards: Annotated[int, typer.Option(metavar="N", help="Split its input N ways, to use several devices.")] = 1,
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
        )
    for warning in caught:
        print(output.plain(f"freeride: {warning.message}"), file=sys.stderr)
    if input_note:
        print(f"freeride: {input_note}", file=sys.stderr)
    _note_if_no_agent(address)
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


def _note_if_no_agent(address: str | None) -> None:
    if sys.stderr.isatty() and not (
        cluster_address.chosen(address) or control.agent_is_running(Paths.from_environment())
    ):
        print("freeride: no agent is running here; tasks wait for one (`freeride agents`)", file=sys.stderr)


def _print_status(report: dict[str, Any]) -> None:
    tasks = [
        task | {"name": f"{task['name']} {task['shard']}"} if task.get("shard") else task for task in report["tasks"]
    ]
    devices = [
        device | {"id": _place(device["node"], device["id"])} for device in report["devices"] if "node" in device
    ]
    if devices:  # of a cluster
        tasks = [task | {"device": task["device"] and _place(task["node"], task["device"])} for task in tasks]
    output.print_status(report | {"tasks": tasks, "devices": devices or report["devices"]})


def _place(node: str, device: str) -> str:
    return f"{node}/{device}"


def status(
    task_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    address: Address = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Show the devices, and one task or all. With no agent, it shows what is stored and exits with 1.

    Example: freeride status --json
    """
    show, client = output.print_json if as_json else _print_status, Client(address)
    try:
        show(client.status(task_id))
    except NoAgent:
        stored = from_the_store(Connection(address), task_id)
        if stored["tasks"] or stored["unreadable"]:
            show(stored)
        raise


def wait(
    task_ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after this long: 90, 10m, 2h.")] = None,
    address: Address = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Wait until the tasks have ended. Exits with 0 only if all are done.

    Example: freeride wait --timeout 10m $(freeride submit image-train)
    """
    _note_if_no_agent(address)
    tasks = Client(address).wait(*task_ids, timeout=None if timeout is None else parse_duration_s(timeout))
    if as_json:
        output.print_json({"tasks": tasks})
    not_done = [task for task in tasks if task["state"] != "done"]
    for task in not_done:
        why = f": {task['reason']}" if task["reason"] else ""
        print(output.plain(f"freeride: task {task['id']} {task['state']}{why}"), file=sys.stderr)
    raise typer.Exit(1 if not_done else 0)


def logs(
    task_id: TaskId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the task ends.")] = False,
    address: Address = None,
) -> None:
    """Print a task's output and errors.

    Example: freeride logs -f t6b2e8f3f9a61c0
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for chunk in log_chunks(Connection(address), task_id, follow=follow):
        sys.stdout.buffer.write(output.plain_lines(decoder.decode(chunk)).encode() if sys.stdout.isatty() else chunk)
        sys.stdout.buffer.flush()


def cancel(task_id: TaskId, address: Address = None) -> None:
    """End a task: SIGTERM, and SIGKILL five seconds later. Returns when it is gone.

    Example: freeride cancel t6b2e8f3f9a61c0
    """
    client = Client(address)
    client.cancel(task_id)
    client.wait(task_id)


def retry(task_id: TaskId, address: Address = None) -> None:
    """Queue a failed or cancelled task again. It goes on from its last checkpoint.

    Example: freeride retry t6b2e8f3f9a61c0
    """
    Client(address).retry(task_id)
    _note_if_no_agent(address)
