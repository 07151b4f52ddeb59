"""Runs the lines of docs/recipes.md. Only their waiting times and the port are changed."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from freeride.bus import control
from tests.helpers import ROOT, eventually, trainer, write

pytestmark = [pytest.mark.lane("sleepy"), pytest.mark.slow]


def run_recipe(title, changes=None):
    page = (ROOT / "docs/recipes.md").read_text()
    script = re.search(rf"^## {title}\n.*?```sh\n(.*?)```", page, re.DOTALL | re.MULTILINE)[1]
    for old, new in (changes or {}).items():
        assert old in script
        script = script.replace(old, new)
    search_path = os.pathsep.join([os.getcwd(), os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": search_path, "no_proxy": "127.0.0.1"}
    return subprocess.check_output(["bash", "-ec", script], env=environment, stdin=subprocess.DEVNULL, text=True)


def program(name, source):
    Path(write(name, source)).chmod(0o755)


def test_a_sweep(client):
    write("finetune.py", "import sys; print('trained with', *sys.argv[1:])")
    with trainer():
        assert run_recipe("A sweep") == "trained with --lr 3e-5\n"
    names = [task["name"] for task in client.status(state="done")["tasks"]]
    assert names == ["lr-1e-5", "lr-3e-5", "lr-1e-4"]


def test_a_server(client):
    write("health", "up")
    source = """
        import sys
        from http.server import HTTPServer, SimpleHTTPRequestHandler
        HTTPServer(("127.0.0.1", int(sys.argv[2])), SimpleHTTPRequestHandler).serve_forever()
    """
    write("serve.py", source)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with trainer():
        assert run_recipe("A server", {"8000": port}).endswith("\nup")
    assert client.status("server")["tasks"][0]["state"] == "cancelled"


def test_lm_eval_gets_the_newest_checkpoint(client):
    """lm-eval is no dependency of ours, so a script of that name shows what it would be given."""
    program("lm_eval", '#!/bin/sh\necho "$1 $2 $3 $5 $6 $7 $8"; cat "${4#pretrained=}/config.json"')
    for step in (500, 1000):
        Path(f"out/checkpoint-{step}").mkdir(parents=True)
        write(f"out/checkpoint-{step}/config.json", json.dumps({"step": step}))
    watch_id = run_recipe("lm-eval on each checkpoint", {"30s": "0.1s"}).strip()
    with trainer():
        client.wait(all=True, timeout=120)
    assert client.logs(watch_id).splitlines() == [
        "[out/checkpoint-500]",
        "skipped: out/checkpoint-500 is older than out/checkpoint-1000",
        "",
        "[out/checkpoint-1000]",
        "--model hf --model_args --tasks hellaswag --output_path scores",
        '{"step": 1000}',
    ]


@pytest.mark.lane("untimed")
def test_a_slurm_job_finishes_its_backlog(stand_in_gpu, paths):
    program("train.sh", "#!/bin/sh\nmkdir ckpt; echo 1 > ckpt/step-1; echo 2 > ckpt/step-2")
    write("eval.py", "import sys; open('scores', 'a').write(open(sys.argv[1]).read())")
    run_recipe("A Slurm job that finishes its backlog", {"30s": "0.3s"})
    assert Path("scores").read_text() == "1\n2\n"
    eventually(lambda: not control.agent_is_running(paths))
