"""`freeride launch`, with real commands and the agent that it starts."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from freeride.bus import control
from freeride.client import Client
from tests.helpers import CORE, PROGRAMS, cli, eventually, is_gone, write

LAUNCH = [sys.executable, "-m", "freeride", "launch", "--devices", CORE, "--"]
pytestmark = pytest.mark.lane("sleepy")


def launch(*command, **variables):
    environment = os.environ | {"FREERIDE_DEVICE": CORE} | variables
    return subprocess.run([*LAUNCH, *map(str, command)], env=environment, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def no_agent_is_left(paths):
    yield
    eventually(lambda: not control.agent_is_running(paths))


def agents_of(paths):
    def is_ours(process):
        try:
            return "--for-launches" in process.cmdline() and process.environ()["FREERIDE_DIR"] == str(paths.home)
        except (psutil.Error, KeyError):
            return False

    return [process.pid for process in psutil.process_iter() if is_ours(process)]


def test_eight_launches_share_one_agent_which_stays_for_the_last(paths):
    command = [*LAUNCH, "sh", "-c", "echo started; read line"]
    launches = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    assert [each.stdout.readline() for each in launches] == ["started\n"] * 8
    (agent_pid,) = agents_of(paths)
    for each in launches[1:]:
        each.communicate("\n")
    assert cli("status").returncode == 0
    assert agents_of(paths) == [agent_pid]
    launches[0].communicate("\n")


def test_signals_and_the_exit_status_are_the_commands_own():
    script = "trap 'exit 7' USR1; echo started; while :; do sleep 0.05; done"
    for number, expected in ((signal.SIGUSR1, 7), (signal.SIGTERM, -signal.SIGTERM)):
        with subprocess.Popen([*LAUNCH, "sh", "-c", script], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.send_signal(number)
            assert process.wait() == expected


@pytest.mark.parametrize("fault", ["killed", "folder removed"])
def test_the_agent_comes_back_for_as_long_as_a_launch_needs_it(paths, fault):
    command = [*LAUNCH, "sh", "-c", "echo started; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        job.stdout.readline()
        if fault == "killed":
            (pid,) = agents_of(paths)
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: is_gone(pid))
        else:
            shutil.rmtree(paths.live)
        eventually(lambda: cli("status").stdout.startswith("DEVICE"), 20)
        time.sleep(0.6)  # it would have left by now, had it lost sight of the launch
        assert len(agents_of(paths)) == 1
        job.communicate("\n")


def test_an_agent_that_already_runs_is_used_and_left(paths, request):
    request.getfixturevalue("agent")
    result = launch("true")
    assert (result.returncode, agents_of(paths)) == (0, [])
    assert "keeps the options" in result.stderr
    assert Client().status()["devices"]


def test_training_goes_on_if_no_agent_can_start():
    write("a-file", "")
    result = launch("echo", "trained", FREERIDE_STATE_DIR="a-file/state")
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert "training goes on with no agent" in result.stderr


def test_a_missing_command_starts_nothing(paths):
    result = launch("no-such-trainer")
    assert (result.returncode, len(result.stderr.splitlines()), paths.live.exists()) == (127, 1, False)


def test_the_users_own_sitecustomize_still_runs_and_nothing_is_loaded_without_a_framework(tmp_path):
    write("sitecustomize.py", "MINE = True")
    source = "import sys, sitecustomize; print(sitecustomize.MINE, 'freeride' in sys.modules)"
    assert launch(sys.executable, "-P", "-c", source, PYTHONPATH=str(tmp_path)).stdout == "True False\n"


@pytest.mark.slow
def test_a_plain_job_lends_its_loader_stalls_and_checkpoint_writes():
    result = launch(sys.executable, PROGRAMS / "plain_job.py")
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert seen.pop("loader") >= 4
    assert seen.pop("torch.save") >= 2
    assert seen == {"safetensors": 1, "background": 0, "whole": True, "has_budget": True}


def test_a_framework_that_is_not_understood_gets_one_warning_and_shows_as_unhooked(tmp_path):
    package = tmp_path / "later/megatron/core/pipeline_parallel"
    package.mkdir(parents=True)
    for folder in (package, *package.parents[:2]):
        (folder / "__init__.py").touch()
    (package / "schedules.py").write_text("import torch")
    script = write(
        "train.py",
        """
        import time, megatron.core.pipeline_parallel.schedules, freeride
        while not (reason := freeride.Client().status()["devices"][0]["unhooked"]):
            time.sleep(0.02)
        print(reason)
        """,
    )
    result = launch(sys.executable, script, PYTHONPATH=str(tmp_path / "later"))
    assert (result.returncode, result.stdout) == (0, "this version of Megatron-Core is not known\n")
    assert result.stderr.count("FreeRide lends nothing") == 1
