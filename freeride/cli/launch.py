"""`freeride launch`. It becomes the training command, so signals and the exit status need no passing on."""

import contextlib
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from freeride.agents import launches
from freeride.agents.options import Options
from freeride.bus.page import Page, Role
from freeride.cli import node_commands, other_nodes, output
from freeride.cli.task_commands import Address
from freeride.cluster import address as cluster_address
from freeride.errors import FreeRideError
from freeride.hooks import setting, startup
from freeride.system import binaries, mps, task_environment
from freeride.system import devices as device_names
from freeride.system.paths import Paths, lasting_link

NOT_FOUND, NOT_RUNNABLE = 127, 126


def launch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND")],
    devices: node_commands.Devices = None,
    max_slowdown: node_commands.MaxSlowdown = "1%",
    reserve: node_commands.Reserve = "0",
    sharing: node_commands.SharingMode = node_commands.Sharing.ISOLATED,
    metrics_port: node_commands.MetricsPort = None,
    address: Address = None,
    lend_unused: node_commands.LendUnused = "off",
    lend_silent: node_commands.LendSilent = "off",
    lend_memory: node_commands.LendMemory = False,
    adapt: Annotated[
        bool,
        typer.Option("--adapt", help="Change the pipeline's schedule while a link is slow, as attach(adapt=True)."),
    ] = False,
) -> None:
    """Run a training command with the hooks attached, and start this node's agent if none runs.

    The options are for that agent, which leaves after the last launch.

    Example: freeride launch -- torchrun --nproc-per-node 4 train.py
    """
    options = node_commands.agent_options(
        max_slowdown,
        reserve,
        sharing,
        metrics_port=metrics_port,
        address=address or "",
        lend_unused=lend_unused,
        lend_silent=lend_silent,
        lend_memory=lend_memory,
    )
    device_ids = _readable(devices.split(",")) if devices else None
    if shutil.which(command[0]) is None:
        _say(f"cannot run {command[0]}: {'it is not executable' if os.path.exists(command[0]) else 'no such command'}")
        raise typer.Exit(NOT_RUNNABLE if os.path.exists(command[0]) else NOT_FOUND)
    if setting.reason_to_stay_out() is None:
        paths = Paths.from_environment()
        if os.environ.get("FREERIDE_DIR"):
            os.environ["FREERIDE_DIR"] = str(paths.home)  # the script may change its directory
        if adapt:
            os.environ["FREERIDE_ADAPT"] = "1"
        flags = [f"--max-slowdown={max_slowdown}", f"--reserve={reserve}", f"--sharing={sharing}"]
        flags += [f"--address={_usable(address)}", f"--lend-unused={lend_unused}", f"--lend-silent={lend_silent}"]
        if lend_memory:
            flags.append("--lend-memory")
        if metrics_port:
            flags.append(f"--metrics-port={metrics_port}")
        is_usual = options == node_commands.agent_options("1%", "0", node_commands.Sharing.ISOLATED) and not devices
        served = device_ids or _usual_gpus(options)
        if device_ids != []:
            _join(paths, [*flags, f"--devices={','.join(served)}"] if served else flags, is_usual)
        other_nodes.pass_on([*flags, f"--devices={devices}"] if devices else flags, paths)
        if other_nodes.is_open_mpi(command[0]):
            _say("under Open MPI this lends only this node. For all: mpirun ... freeride launch -- python train.py")
        _preload_the_guard(paths)
        if options.lend_silent_ns or _agent_lends_silence(paths):
            os.environ[task_environment.SILENCE] = "1"
        if options.use_mps:
            mps.join(paths.mps)
        _put_the_hooks_on_the_path()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and the command would inherit that
    try:
        os.execvp(command[0], command)
    except OSError as error:
        _say(f"cannot run {command[0]}: {error.strerror}")
        raise typer.Exit(NOT_RUNNABLE) from error


def launch_again() -> None:
    """Becomes this same Python program, under the launch that another node has passed on."""
    command = typer.Typer(add_completion=False)
    command.command(context_settings={"allow_interspersed_args": False})(launch)
    command(other_nodes.arguments_to_launch_again(), standalone_mode=False)


def _usual_gpus(options: Options) -> list[str]:
    """Other launches may see other GPUs than this one does, and a GPU with no trainer is left alone anyway."""
    visible = device_names.visible_gpus()
    if options.lend_unused_ns is not None:
        return visible  # not so here, and the others may be another job's
    return device_names.all_gpus() if visible else []


def _put_the_hooks_on_the_path() -> None:
    folder = str(Path(startup.__file__).parent)
    others = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *(path for path in others if path != folder)])


def _readable(names: list[str]) -> list[str]:
    found = []
    for name in names:
        try:
            found.append(device_names.resolve(name))
        except device_names.UnreadableGpu as error:
            _say(f"training goes on, and that GPU is not lent: {error}")
    return found


def _preload_the_guard(paths: Paths) -> None:
    """It goes last, so that the user's own libraries are found first, as they are without it."""
    library = binaries.GUARD_LIBRARY
    if re.search(r"[\s:$]", str(library)):  # LD_PRELOAD cannot hold these
        try:
            library = lasting_link(library)
        except (OSError, FreeRideError) as error:
            _say(f"training goes on with no guard: {error}")
            return
    others = [path for path in task_environment.preloaded(os.environ) if path != str(library)]
    os.environ["LD_PRELOAD"] = ":".join([*others, str(library)])
    os.environ[task_environment.GUARD] = str(paths.live)


def _agent_lends_silence(paths: Paths) -> bool:
    for path in paths.live.glob("GPU-*.page"):
        with contextlib.suppress(OSError, FreeRideError):
            page = Page(path)
            lends = bool(page.fields.silent_after_ns) and page.is_claimed_by_another(Role.AGENT)
            page.resign()
            if lends:
                return True
    return False


def _usable(address: str | None) -> str:
    """A variable that was meant for another Python must not keep the training from starting."""
    try:
        return cluster_address.chosen(address) or ""
    except FreeRideError as error:
        _say(f"this node stays out of the cluster: {error}")
        return ""


def _join(paths: Paths, flags: list[str], is_usual: bool) -> None:
    """The command inherits the lock that keeps the agent there."""
    try:
        lock, has_started = launches.join(paths, flags)
    except (FreeRideError, OSError) as error:
        _say(f"training goes on with no agent: {error}")
        return
    with lock:
        os.set_inheritable(os.dup(lock.fileno()), True)
    if not has_started and not is_usual:
        _say("an agent already runs here, and keeps the options that it was started with")


def _say(text: str) -> None:
    print(f"freeride: {output.plain(text)}", file=sys.stderr, flush=True)
