"""The examples, as their first lines say to run them."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from freeride.agents.temporary import running_agent
from freeride.client import Client
from freeride.demo.side_work import Submitted
from freeride.system import devices
from tests.helpers import PROGRAMS, ROOT, cli, run_alone

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LAUNCH = [sys.executable, "-m", "freeride", "launch", "--"]


def losses(script, launcher=(), **variables):
    on_cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*launcher, *TORCHRUN, "--nproc-per-node=2", script, "--steps=10"]
    output = subprocess.check_output(command, env=os.environ | on_cpu | variables, text=True)
    return [line for line in output.splitlines() if line.startswith("step ")]


def bubbles():
    return [device["bubbles"] for device in Client().status()["devices"]]


@pytest.mark.slow
def test_the_deepspeed_trainer_trains_the_same_with_its_line_or_with_launch_in_its_place():
    source = (ROOT / "examples/deepspeed_trainer.py").read_text()
    unedited = Path("unedited.py")
    unedited.write_text(source.replace("freeride.attach(engine)", "").replace("import freeride", ""))
    with running_agent(["cpu:0", "cpu:1"]):
        alone = losses(ROOT / "examples/deepspeed_trainer.py", FREERIDE_DISABLE="1")
        assert (len(alone), bubbles()) == (1, [0, 0])
        task = Submitted(["echo", "ran in a bubble"])
        assert losses(unedited, LAUNCH) == alone
        assert min(bubbles()) >= 10
        assert task.status()["state"] == "done"


@pytest.mark.slow
def test_the_torch_trainer_is_hooked_by_launch():
    with running_agent(["cpu:0", "cpu:1"]):
        assert len(losses(ROOT / "examples/torch_trainer.py", LAUNCH)) == 1
        assert min(bubbles()) >= 9


@pytest.mark.gpu
def test_the_megatron_trainer_with_both_ranks_on_one_gpu():
    gpu = devices.visible_gpus()[0]
    job = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29517"}
    job |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    command = [sys.executable, ROOT / "examples/megatron_trainer.py", "--steps=10"]

    def start_rank(**own):
        return subprocess.Popen(command, env=os.environ | job | own, stdout=subprocess.PIPE, text=True)

    with running_agent([gpu]):
        first = start_rank(RANK="0", NCCL_HOSTID="first", FREERIDE_DEVICE="cpu:9999")
        last = start_rank(RANK="1", NCCL_HOSTID="last")
        try:
            assert "step 10 loss" in last.communicate(timeout=120)[0]
        finally:
            first.kill()
            last.kill()
        assert bubbles()[0] >= 9


@pytest.mark.gpu
def test_a_fine_tuning_script_finishes_in_the_bubbles_of_a_launched_deepspeed_job_over_nccl():
    """Both ranks are on one GPU, which the second alone lends."""
    as_two_hosts = (
        'export LOCAL_RANK=0 NCCL_HOSTID=host$RANK; [ $RANK = 0 ] && export FREERIDE_DEVICE=cpu:9999; exec "$@"'
    )
    script = [sys.executable, "-u", PROGRAMS / "frameworks/uneven_pipeline.py"]
    job = [*LAUNCH, *TORCHRUN, "--nproc-per-node=2", "--no-python", "sh", "-c", as_two_hosts, "sh", *script]
    variables = os.environ | {"DS_ACCELERATOR": "cuda", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

    def start(folder, **more):
        os.mkdir(folder)
        with open(f"{folder}/out", "w") as out:
            process = stack.enter_context(subprocess.Popen(job, cwd=folder, env=variables | more, stdout=out))
        stack.callback(process.terminate)
        return process

    def losses_in(folder):
        return list(dict.fromkeys(re.findall(r"loss (\d\.\d+)", Path(folder, "out").read_text())))

    with contextlib.ExitStack() as stack:
        alone = start("alone", FREERIDE_DISABLE="1")
        start("launched")
        subprocess.run(
            [sys.executable, ROOT / "bench/harness/inputs.py", "language_model", "model", "[4, 256]"], check=True
        )
        tuning = [sys.executable, ROOT / "examples/finetune_script.py", "--model=model", "--out=tuned", "--steps=50"]
        task_id = cli("submit", "--", *tuning).stdout.split()[0]
        (task,) = Client().wait(task_id, timeout=200)
        alone.terminate()
        print(cli("status").stdout, Client().logs(task_id)[-300:])
        (device,) = Client().status()["devices"]
    assert (task["state"], task["attempts"], device["guarded"]) == ("done", 1, True)
    assert Path("tuned/model.safetensors").exists()
    count = min(len(losses_in("alone")), len(losses_in("launched")))
    assert count > 20
    assert losses_in("alone")[:count] == losses_in("launched")[:count]


@pytest.mark.lane("untimed")
def test_the_async_task_learns():
    run_alone(f"{ROOT}/examples/async_task.py:fit", "--out", "losses.txt", "--steps", 100)
    first, *_, last = map(float, Path("losses.txt").read_text().split())
    assert last < first / 1000
