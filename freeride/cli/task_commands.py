"""Commands about side tasks."""

import codecs
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from freeride.bus import devices
from freeride.cli import output
from freeride.client import Client
from freeride.errors import FreeRideError
from freeride.units import parse_duration_s
from freeride.worker.pacing import Pacer
from freeride.worker.runner import run_task

TaskId = Annotated[str, typer.Argument(metavar="ID")]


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
    priority: Annotated[int, typer.Option(help="Higher goes first.")] = 0,
    gpu_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Start only when this much is free.")] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Start only when this much is free.")] = None,
    no_gate: Annotated[bool, typer.Option("--no-gate", help="Do not preload the CUDA gate.")] = False,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a variable; repeatable.")] = None,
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
        key, equals, value = assignment.partition("=")
        if not equals:
            raise FreeRideError(f"--env takes NAME=VALUE, not {assignment!r}")
        variables[key] = value
    task_id = Client().submit(
        *([words] if ctx.meta["is_command"] else words),
        name=name,
        device=device,
        priority=priority,
        gate=not no_gate,
        env=variables,
        gpu_memory=gpu_memory,
        host_memory=host_memory,
    )
    if as_json:
        output.print_json({"id": task_id})
    else:
        print(task_id)


def status(
    task_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None, as_json: output.JsonFlag = False
) -> None:
    """Show the devices, and one task or all.

    Example: freeride status --json
    """
    (output.print_json if as_json else output.print_status)(Client().status(task_id))


def wait(
    task_ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after this long: 90, 10m, 2h.")] = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Wait until the tasks have ended. Exits with 0 only if all are done.

    Example: freeride wait --timeout 10m $(freeride submit image-train)
    """
    tasks = Client().wait(*task_ids, timeout=None if timeout is None else parse_duration_s(timeout))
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
) -> None:
    """Print a task's output and errors.

    Example: freeride logs -f t3f9a61c07b
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for chunk in Client()._log_chunks(task_id, follow=follow):
        sys.stdout.buffer.write(output.plain_lines(decoder.decode(chunk)).encode() if sys.stdout.isatty() else chunk)
        sys.stdout.buffer.flush()


def cancel(task_id: TaskId) -> None:
    """End a task: SIGTERM, and SIGKILL five seconds later. Returns when it is gone.

    Example: freeride cancel t3f9a61c07b
    """
    client = Client()
    client.cancel(task_id)
    client.wait(task_id)


def run(
    target: Annotated[str, typer.Argument(metavar="TASK")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGUMENTS]")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cpu:N or a GPU; by default the first GPU, if any.")] = None,
) -> None:
    """Run a task alone, here and now, with no agent. `freeride run TASK --help` lists its arguments.

    Example: freeride run pagerank edges.txt --out ranks.csv
    """
    backend = "cpu" if device == "cpu" or (device is None and not devices.visible_gpus()) else "cuda"
    if device not in (None, "cpu"):
        devices.require_present(chosen := devices.resolve(str(device)))
        if (core := devices.core_of(chosen)) is None:
            os.environ["CUDA_VISIBLE_DEVICES"] = chosen
        else:
            backend = "cpu"
            os.sched_setaffinity(0, {core})
    run_task(target, arguments or [], backend, Pacer(output.StepPrinter()))
