"""`freeride profile`: a launch under an agent of its own, which has no tasks."""

import os
import signal
import subprocess
import sys
from typing import Annotated

import typer

from freeride.bus.trainer_status import PROFILE_VARIABLE
from freeride.cli import launch, node_commands, output, report
from freeride.errors import FreeRideError
from freeride.hooks import setting
from freeride.report import gain_estimate, wording
from freeride.store import history_reader, history_writer
from freeride.system import devices as device_names
from freeride.system.paths import Paths
from freeride.units import parse_size_bytes

SILENCE = "200ms"
STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
PASSED_ON = STOPPING | {signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_THE_KERNEL = 0x80


def profile(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND")],
    devices: node_commands.Devices = None,
    gpu_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Would a task that needs this fit?")] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The same, for the host's memory.")] = None,
    price: report.Price = None,
    html: report.HtmlFile = None,
    trace: report.TraceFile = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Run a training command with no side tasks, and show each stage's bubbles, free memory and possible gain.

    The report comes when the command ends, after Ctrl-C too. The exit status is the command's.

    Example: freeride profile --gpu-memory 8G -- torchrun --nproc-per-node 4 train.py
    """
    from freeride.agents.temporary import private_directory, running_agent

    size = gain_estimate.Size(*(None if text is None else parse_size_bytes(text) for text in (gpu_memory, host_memory)))
    if reason := setting.reason_to_stay_out():
        raise FreeRideError(f"there would be nothing to see, since {reason}")
    # A launcher may choose other GPUs than those that are visible here.
    usual = device_names.all_gpus() if device_names.visible_gpus() else device_names.default_devices()
    served = list(map(device_names.resolve, devices.split(","))) if devices else usual
    for device in served:
        device_names.require_present(device)
    with private_directory():
        with running_agent(served, "--max-slowdown=off", f"--lend-silent={SILENCE}", "--lend-memory"):
            exit_code, was_stopped = _train(command, as_json)
        found, _ = history_reader.load(history_writer.folder(Paths.from_environment().state))
    failure = exit_code if exit_code and not was_stopped else None
    assessed = gain_estimate.assess(found, size, price, has_failed=failure is not None) | {"exit_code": exit_code}
    if found or as_json:
        summary = wording.of_gain_estimate(assessed, size != gain_estimate.Size(), failure)
        try:
            report.show("FreeRide profile", summary, assessed if as_json else None, found, html, trace)
        except FreeRideError as error:
            print(f"freeride: {output.plain(str(error))}", file=sys.stderr)
            exit_code = exit_code or 1
    if found and as_json:
        for line in wording.limits_of_profile(assessed, failure):
            print(f"freeride: {output.plain(line)}", file=sys.stderr)
    if not found and exit_code not in (launch.NOT_FOUND, launch.NOT_RUNNABLE):
        cause = _why_nothing_was_seen(failure, was_stopped)
        print(f"freeride: no training was seen on {', '.join(served)}: {cause}", file=sys.stderr)
    raise typer.Exit(exit_code)


def _why_nothing_was_seen(failure: int | None, was_stopped: bool) -> str:
    if was_stopped:
        return "the command was stopped before its first step"
    if failure is not None:
        return f"the command failed with status {failure}, and its own output says why"
    return (
        "no pipeline was found, and no step of a torch optimizer. The command must train there for a few steps, "
        "in a Python that has FreeRide, or mark its waits with freeride.bubble()"
    )


def _train(command: list[str], keeps_stdout_clear: bool) -> tuple[int, bool]:
    """Returns the exit status, and whether the user asked for a stop.

    The command shares our terminal and process group. Once it has ended, signals no longer cut the report short.
    """
    passed_on = {number for number in PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN}
    awaited = passed_on | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "freeride", "launch", "--", *command],
        stdout=sys.stderr if keeps_stdout_clear else None,
        env=os.environ | {PROFILE_VARIABLE: "1"},
        close_fds=False,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
    )
    received: set[int] = set()

    def pass_on(number: int, _: object = None) -> None:
        received.add(number)
        child.send_signal(number)

    for number in passed_on:  # should a library's thread take it
        signal.signal(number, pass_on)
    while (exit_code := child.poll()) is None:
        got = signal.sigtimedwait(awaited, 0.2)
        # A key at the terminal has reached the command already, and a second SIGINT would cut its clean-up short.
        is_a_key = got and got.si_code == _SENT_BY_THE_KERNEL and got.si_signo != signal.SIGHUP
        if got and is_a_key:
            received.add(got.si_signo)
        elif got and got.si_signo in passed_on:
            pass_on(got.si_signo)
    return exit_code if exit_code >= 0 else 128 - exit_code, not received.isdisjoint(STOPPING)
