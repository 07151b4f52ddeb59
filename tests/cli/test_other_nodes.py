"""`freeride launch` in front of a launcher that starts other nodes. The other node is this one, with another set-up."""

import json
import os
import sys
from pathlib import Path

import pytest

from freeride.bus import control
from freeride.system import binaries
from freeride.system.paths import Paths
from tests.helpers import CORE, cli, eventually, write

pytestmark = pytest.mark.lane("untimed")

RANK = """
    import json, os, sys, freeride
    (device,) = freeride.Client().status()["devices"]
    print(json.dumps({"device": device, "arguments": sys.argv[1:], "variables": dict(os.environ)}))
"""


@pytest.fixture
def other_node(tmp_path, paths):
    other = Paths.from_environment({"FREERIDE_DIR": str(tmp_path / "other")})
    yield other
    eventually(lambda: not control.agent_is_running(paths) and not control.agent_is_running(other))


def launch(*command, **variables):
    options = [f"--devices={CORE}", "--max-slowdown=off", "--adapt"]
    result = cli("launch", *options, "--", *command, env=os.environ | {"FREERIDE_NOTICES": "lo"} | variables)
    assert result.returncode == 0, result.stderr
    return result


def assert_launched(result, other_node):
    (seen,) = (json.loads(line) for line in result.stdout.splitlines() if line.startswith('{"device"'))
    variables = seen["variables"]
    assert (seen["device"]["id"], seen["device"]["budget"]) == (CORE, "no budget: --max-slowdown is off")
    assert (variables["FREERIDE_GUARD"], variables["LD_PRELOAD"]) == (str(other_node.live), str(binaries.GUARD_LIBRARY))
    assert (variables["FREERIDE_NOTICES"], variables["FREERIDE_ADAPT"], seen["arguments"][-1]) == ("lo", "1", "a b")


@pytest.mark.exhaustive
def test_deepspeed_with_a_hostfile(other_node, tmp_path):
    """As ssh does, this pdsh runs its command in a shell that has none of the caller's variables."""
    write(
        "pdsh",
        f"""\
        #!/bin/bash
        shift 5
        command=$(echo "$*" | sed s/%n/0/)
        exec env -i PATH=/usr/bin:/bin DS_ACCELERATOR=cpu FREERIDE_DIR={other_node.home} bash -c "$command"
        """,
    )
    Path("pdsh").chmod(0o700)
    deepspeed = [Path(sys.executable).with_name("deepspeed"), "--hostfile", write("hosts", "other slots=1\n")]
    options = ["--force_multi", "--no_ssh_check", "--master_addr=127.0.0.1"]
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "DS_ACCELERATOR": "cpu"}
    assert_launched(launch(*deepspeed, *options, write("rank.py", RANK), "a b", **variables), other_node)


def as_srun(other_node):
    """It passes on every variable, and with them the name of the node that it was run on."""
    return ["env", "FREERIDE_LAUNCHED_ON=the-first-node", f"FREERIDE_DIR={other_node.home}"]


def test_a_launcher_that_passes_on_every_variable(other_node):
    assert_launched(launch(*as_srun(other_node), sys.executable, write("rank.py", RANK), "a b"), other_node)


def test_the_training_goes_on_where_the_launch_fails(other_node):
    result = launch(*as_srun(other_node), "PYTHON_FREERIDE_LAUNCH=cut", sys.executable, "-c", "print('trained')")
    assert result.stdout == "trained\n" and "training goes on" in result.stderr


@pytest.mark.parametrize("is_open_mpi", [True, False])
def test_open_mpi_is_said_to_leave_the_other_nodes_out(other_node, tmp_path, is_open_mpi):
    """MPICH's mpirun passes on every variable."""
    for name in ["mpirun", "ompi_info"] if is_open_mpi else ["mpirun"]:
        write(name, "#!/bin/sh\necho trained\n")
        Path(name).chmod(0o700)
    result = launch("mpirun", "python", "train.py", PATH=str(tmp_path))
    assert (result.stdout, "mpirun ... freeride launch --" in result.stderr) == ("trained\n", is_open_mpi)
