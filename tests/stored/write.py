"""Wrote the folder `first_release`. Run it with that release (commit 8366e36) on PYTHONPATH, and nothing else set.

The files are as that code left them, but for three things of the machine, each of which is replaced by a mark.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from freeride import Client
from freeride.demo.processes import Child, running_agent

HERE = Path(__file__).resolve().parent
CORE = f"cpu:{max(os.sched_getaffinity(0))}"


def alone(task_id):
    return subprocess.Popen([sys.executable, "-m", "freeride", "run", "--device=cpu", "--resume", task_id])


def fill_a_queue(root):
    client, ids = Client(), {}
    with running_agent([CORE]), Child([HERE.parent / "programs/toy_trainer.py", CORE, 0.01, 0.05]):
        ids["done"] = client.submit(["true"], key="nightly")
        ids["failed"] = client.submit(["test", "-e", "mended"])
        client.wait(*ids.values())
    with running_agent([CORE]) as agent, Child([HERE.parent / "programs/toy_trainer.py", CORE, 0.01, 0.05]):
        ids["running"] = client.submit(["sh", "-c", "echo attempt $FREERIDE_ATTEMPT; [ -e mended ] || sleep 100"])
        while not client.logs(ids["running"]):
            time.sleep(0.05)
        agent.process.kill(), agent.process.wait()
    ids["after"] = client.submit(["sh", "-c", "echo $WHO"], env={"WHO": "the submitter"}, after=ids["running"])
    client.cancel(ids.setdefault("cancelled", client.submit(["true"])))
    for name in ("sums", "epochs", "fit"):
        ids[name] = client.submit(f"jobs.py:{name}", "out")
        alone(ids[name]).wait()
    ids["shards"] = client.submit("jobs.py:shards", "out", shards=2)
    alone(ids["shards"]).wait()
    Path("edges.txt").write_text("1 2\n2 3\n3 1\n4 1\n")
    ids["pagerank"] = client.submit("pagerank", "edges.txt", "--iterations=30000", "--out=ranks.csv")
    with alone(ids["pagerank"]) as process:
        while not (root / "state/tasks" / ids["pagerank"] / "checkpoint/checkpoint.json").exists():
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
    return ids


def main():
    root = Path(tempfile.mkdtemp())
    os.environ.clear()
    os.environ.update(FREERIDE_DIR=str(root), PATH=os.defpath, PYTHONPATH=sys.path[1], PYTHONDONTWRITEBYTECODE="1")
    (root / "work").mkdir()
    os.chdir(root / "work")
    shutil.copy(HERE / "jobs.py", ".")
    (root / "ids.json").write_text(json.dumps(fill_a_queue(root), indent=2))
    os.remove("jobs.py")
    marks = {str(root): "@ROOT@", sys.executable: "@PYTHON@", sys.path[1]: "@SOURCE@", os.uname().nodename: "node"}
    for path in (path for path in root.rglob("*") if path.is_file() and not path.name.startswith("state-")):
        text = path.read_text()
        for found, mark in marks.items():
            text = text.replace(f'"{found}', f'"{mark}')
        path.write_text(text)
    shutil.move(root, HERE / "first_release")


if __name__ == "__main__":
    main()
