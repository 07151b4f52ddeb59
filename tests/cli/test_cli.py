import json
import sys

import pytest

from tests.cli import in_process
from tests.helpers import CORE, cli, trainer, write

pytestmark = pytest.mark.lane("sleepy")


def assert_one_clear_line(result, advice):
    assert result.returncode != 0
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1
    assert advice in result.stderr


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("status", "start one with `freeride agents`"),
        ("submit -- docker run image", "would escape the gate"),
        ("submit --after t404 -- true", "no task has the id"),
        ("submit --retries -1 -- true", "from 0 to"),
        ("submit --time-limit 0 -- true", "above zero"),
        ("agents --max-slowdown 1", "such as 1% or 0.01"),
        ("agents --devices cpu:0 --sharing mps", "is for GPUs"),
        ("run", "either a task or --resume"),
        ("submit pagerang", "give one of pagerank"),
        ("submit python train.py", "put -- before it"),
        ("submit -- no-such-program", "no such command"),
        ("submit absent.py:train", "no such file: absent.py"),
        ("submit present.py:train", "has no function 'train'"),
        ("submit pagerank absent.txt --out r.csv", "no such file: absent.txt"),
        ("submit pagerank present.py", "--out is required"),
        ("submit --gpu-memory 8Q -- true", "such as 512M or 8G"),
        ("submit --gpu-memory 8 -- true", "with a unit"),
        ("submit --env TOKEN -- true", "NAME=VALUE"),
        ("submit --device tpu -- true", "is not a device"),
        ("submit --priority high -- true", "see `freeride submit --help`"),
        ("wait t1 --timeout soon", "not a duration"),
        ("run present.py:unmarked", "marked @freeride.task"),
        ("agents --devices cpu:9999", "there is no core 9999"),
        ("demo --graph absent.txt", "no such file"),
    ],
)
@pytest.mark.lane("untimed")
def test_mistakes_get_one_clear_line(arguments, advice):
    write("present.py", "def unmarked(ctx): pass")
    assert_one_clear_line(cli(*arguments.split()), advice)


@pytest.mark.slow
def test_mistakes_that_only_the_agent_can_see(agent):
    for command in ("status", "wait", "logs", "cancel", "retry"):
        assert_one_clear_line(cli(command, "t404"), "`freeride status` lists them")
    assert_one_clear_line(cli("agents", "--devices", CORE), "already running")
    assert_one_clear_line(cli("wait", "--timeout", "0.1", cli("submit", "--", "true").stdout.strip()), "no trainer")


@pytest.mark.slow
def test_submit_follow_wait_and_status(agent):
    program = "import sys, time; print(sys.argv[1:]); time.sleep(0.5); print('last')"
    with trainer():
        good = cli(
            "submit", "--name", "\x1b[2Jloud", "--", sys.executable, "-c", program, "--json", "--"
        ).stdout.strip()
        bad = json.loads(cli("submit", "--json", "--", "false").stdout)["id"]
        endless = cli("submit", "--", "sleep", "1000").stdout.strip()
        assert cli("logs", "-f", good).stdout == "['--json', '--']\nlast\n"
        assert cli("wait", good).returncode == 0
        assert_one_clear_line(cli("wait", good, bad), f"task {bad} failed: exited with status 1")
        assert cli("cancel", endless).returncode == 0
        status = json.loads(cli("status", "--json").stdout)
    assert status["schema_version"] == 1
    assert [task["state"] for task in status["tasks"]] == ["done", "failed", "cancelled"]
    keys = "id name state device pid steps total attempts gated exit_code reason"
    assert status["tasks"][0].keys() >= set(keys.split())
    (device,) = status["devices"]
    assert (device["id"], device["trainer"]) == (CORE, True)
    assert device["bubbles"] * 0.05 <= device["bubble_s"] + 0.1
    assert device["bubbles"] > 5
    assert r"\x1b[2Jloud" in cli("status", good).stdout


@pytest.mark.parametrize(
    "command",
    ["demo", "agents", "submit", "status", "wait", "logs", "cancel", "retry", "pause", "resume", "run", "run pagerank"],
)
@pytest.mark.lane("untimed")
def test_help_has_an_example(command):
    result = in_process.freeride(*command.split(), "--help")
    assert result.returncode == 0
    assert "Example" in result.stdout


@pytest.mark.lane("untimed")
def test_run_names_its_gpu_to_a_command_by_number(stand_in_gpu):
    task_id = cli("submit", "--", "printenv", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER").stdout.strip()
    assert cli("run", "--device", stand_in_gpu, "--resume", task_id).stdout.split() == ["0", "PCI_BUS_ID"]
