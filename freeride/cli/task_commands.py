"""Commands about the tasks in the queue. Each takes a task's name, or the start of its id, in place of the id."""

import codecs
import contextlib
import itertools
import shlex
import sys
from typing import Annotated, Any

import typer

from freeride.bus import control
from freeride.cli import output, progress, task_details
from freeride.client import Client, waiting
from freeride.client.connection import Connection
from freeride.client.following import log_chunks
from freeride.client.status import STATES, from_the_agent, from_the_store
from freeride.cluster import address as cluster_address
from freeride.errors import FreeRideError, NoAgent
from freeride.store import lookup
from freeride.store.records import State, is_skipped
from freeride.system.paths import Paths
from freeride.units import parse_duration_s

Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The head of a Ray cluster. By default FREERIDE_ADDRESS.")
]


def complete_id(incomplete: str) -> list[str]:
    """For the shell's completion: the ids and plain names of this node's tasks, with no need of an agent."""
    with contextlib.suppress(FreeRideError), Connection(address="").store() as store:
        by_name = lookup.ids_by_name(store)
        names = [name for name, task_ids in by_name.items() if len(task_ids) == 1 and shlex.quote(name) == name]
        words = [*names, *itertools.chain.from_iterable(by_name.values())]
        return [word for word in words if word.startswith(incomplete)]
    return []


TaskId = Annotated[str, typer.Argument(metavar="ID", autocompletion=complete_id)]
TaskIds = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", autocompletion=complete_id)]


def note_if_no_agent(address: str | None) -> None:
    if not sys.stderr.isatty() or cluster_address.chosen(address):
        return
    if not control.agent_is_running(Paths.from_environment()):
        print("freeride: no agent is running here; tasks wait for one (`freeride agents`)", file=sys.stderr)


def require_ids_or_all(task_ids: list[str] | None, for_all: bool) -> None:
    if bool(task_ids) == for_all:
        raise typer.BadParameter("give either one or more ids, or --all")


def status(
    task_id: Annotated[str | None, typer.Argument(metavar="[ID]", autocompletion=complete_id)] = None,
    states: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="STATE", help="Only tasks in it; repeatable.", autocompletion=lambda: STATES),
    ] = None,
    address: Address = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Show the devices and the tasks, or one task in full. With no agent, it shows what is stored and exits with 1.

    \b
    Examples:
      freeride status --state queued --state running
      freeride status eval.py
    """
    connection = Connection(address)
    if task_id is not None:
        (task_id,) = connection.resolve([task_id])

    def show(report: dict[str, Any]) -> None:
        if as_json:
            output.print_json(report)
        elif task_id and report["tasks"] and report["tasks"][0]["id"] == task_id:
            _print_one(connection, report)
        else:
            output.print_status(_with_places(report), is_filtered=bool(states))

    try:
        show(from_the_agent(connection, task_id, states or ()))
    except NoAgent:
        stored = from_the_store(connection, task_id, states or ())
        if stored["tasks"] or stored["unreadable"]:
            show(stored)
        raise


def _print_one(connection: Connection, report: dict[str, Any]) -> None:
    with connection.store() as store:
        task_details.print_details(store, report["tasks"][0])
    if parts := _with_places(report)["tasks"][1:]:
        print()
        output.print_tasks(parts)


def _with_places(report: dict[str, Any]) -> dict[str, Any]:
    """In a cluster, a device is shown as NODE/DEVICE."""
    if not any("node" in device for device in report["devices"]):
        return report
    devices = [device | {"id": f"{device['node']}/{device['id']}"} for device in report["devices"]]
    tasks = [
        task | {"device": f"{task['node']}/{task['device']}"} if task["device"] else task for task in report["tasks"]
    ]
    return report | {"tasks": tasks, "devices": devices}


def wait(
    task_ids: TaskIds = None,
    for_all: Annotated[bool, typer.Option("--all", help="Until no task is left, nor a path of a watch.")] = False,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after this long: 90, 10m, 2h.")] = None,
    address: Address = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Wait until the tasks have ended. Exits with 0 only if all are done.

    Example: freeride wait --timeout 10m $(freeride submit image-train)
    """
    require_ids_or_all(task_ids, for_all)
    timeout_s = None if timeout is None else parse_duration_s(timeout)
    note_if_no_agent(address)
    connection = Connection(address)
    wait = waiting.begin(connection, task_ids or (), for_all, timeout_s)
    with progress.showing() as show:
        while (tasks := wait.one_slice()) is None:
            show(list(wait.parts.values()))
    if as_json:
        output.print_json({"tasks": tasks})
    not_done = [task for task in tasks if task["state"] != State.DONE]
    for task in not_done:
        why = f": {task['reason']}" if task["reason"] else ""
        print(output.plain(f"freeride: task {task['id']} {task['state']}{why}"), file=sys.stderr)
    if for_all:
        _note_earlier_failures(connection, {task["id"] for task in tasks})
        not_done = [task for task in not_done if not is_skipped(task["state"], task["reason"])]
    raise typer.Exit(1 if not_done else 0)


def _note_earlier_failures(connection: Connection, awaited_ids: set[str]) -> None:
    with connection.store() as store:
        records, _ = store.listing(None)
    if count := sum(record.state is State.FAILED and record.id not in awaited_ids for record in records):
        print(f"freeride: {count} more had failed before this wait: `freeride status --state failed`", file=sys.stderr)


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


def cancel(
    task_ids: TaskIds = None,
    for_all: Annotated[bool, typer.Option("--all", help="Every unfinished task, and every watch.")] = False,
    address: Address = None,
) -> None:
    """End tasks: SIGTERM, and SIGKILL five seconds later. Returns when they are gone.

    Example: freeride cancel t6b2e8f3f9a61c0
    """
    require_ids_or_all(task_ids, for_all)
    client = Client(address)
    client.wait(*client.cancel(*task_ids or (), all=for_all))


def retry(task_id: TaskId, address: Address = None) -> None:
    """Queue a failed or cancelled task again. It goes on from its last checkpoint.

    Example: freeride retry t6b2e8f3f9a61c0
    """
    Client(address).retry(task_id)
    note_if_no_agent(address)


def prune(
    older_than: Annotated[str, typer.Option(metavar="TIME", help="Only tasks that ended so long ago.")] = "7d",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the ids, and remove nothing.")] = False,
    address: Address = None,
) -> None:
    """Remove ended tasks with their logs, checkpoints and FREERIDE_TASK_DIR, and print their ids.

    Keys keep working, and a task stays while another may still start after it.

    Example: freeride prune --older-than 30d --dry-run
    """
    task_ids = Client(address).prune(older_than, dry_run=dry_run)
    for task_id in task_ids:
        print(task_id)
    print(f"freeride: {'would prune' if dry_run else 'pruned'} {len(task_ids):,} of the tasks", file=sys.stderr)
