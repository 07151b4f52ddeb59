"""One input, spread over several devices, with one id and one output."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image

from freeride import Client, FreeRideError
from freeride.agents.temporary import running_agent
from freeride.tasks.language import records
from freeride.tasks.vision import networks
from freeride.worker.joining import Shard
from freeride.worker.pacing import Pacer
from freeride.worker.runner import run_task
from tests.helpers import CORE, PROGRAMS, cli, eventually, trainer, write

pytestmark = pytest.mark.lane("untimed")

NUMBERS = f"{PROGRAMS}/sharded_numbers.py:numbers"


@pytest.fixture
def run_shard(monkeypatch, tmp_path):
    """Runs a shard in this process, so that torch is imported once."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (shared := tmp_path / "shared").mkdir()

    def run(index, count, target, *arguments):
        (own := tmp_path / f"task{index}").mkdir(exist_ok=True)
        monkeypatch.setenv("FREERIDE_SHARDS_DIR", str(shared))
        monkeypatch.setenv("FREERIDE_TASK_DIR", str(own))
        pacer = Pacer(lambda *_: None)
        run_task(target, list(map(str, arguments)), "cpu", pacer, own / "checkpoint", Shard(index, count, shared))

    return run


def hidden_files():
    return [name for name in os.listdir() if name.startswith(".")]


def make_photos(*names):
    Path("photos").mkdir(exist_ok=True)
    for number, name in enumerate(names):
        Image.new("RGB", (40, 40), (number * 40, 0, 0)).save(f"photos/{name}")


def test_one_id_serves_every_command_and_a_killed_shard_repeats_no_line(client):
    whole = cli("submit", "--shards=3", "--key=k", NUMBERS, "out.txt", 90).stdout.strip()
    assert client.submit(NUMBERS, "out.txt", 90, shards=3, key="k") == whole
    after = client.submit(["cp", "out.txt", "copy.txt"], after=whole)
    with trainer():
        eventually(lambda: client.status(whole)["tasks"][0]["steps"] > 40)
        entry, *shards = client.status(whole)["tasks"]
        assert (entry["id"], entry["state"]) == (whole, "running")
        assert [(shard["shard"], shard["state"]) for shard in shards] == [
            ("0/3", "running"),
            ("1/3", "queued"),
            ("2/3", "queued"),
        ]
        assert "runs another of the shards" in shards[1]["reason"]
        os.kill(shards[0]["pid"], signal.SIGKILL)
        client.cancel(whole)
        assert [task["state"] for task in client.wait(whole, after, timeout=120)] == ["cancelled", "failed"]
        assert not Path("out.txt").exists()
        Path("go").touch()
        client.retry(whole)
        client.retry(after)
        followed = cli("logs", "-f", whole).stdout
        assert cli("wait", whole, after).returncode == 0
    assert Path("copy.txt").read_text().split() == list(map(str, range(90)))
    assert all(f"[shard {index}/3]\n" in followed for index in range(3))
    assert [task["id"] for task in client.status()["tasks"]] == [whole, *(shard["id"] for shard in shards), after]
    assert hidden_files() == []
    with pytest.raises(FreeRideError, match="is done"):
        client.retry(whole)


def test_a_command_is_told_its_shard_and_only_failed_shards_are_retried():
    client = Client()
    script = 'echo $FREERIDE_SHARD >> ran.txt; [ $FREERIDE_SHARD.$FREERIDE_ATTEMPT != 1/3.1 ] || { echo "no"; exit 3; }'
    whole = client.submit(["sh", "-c", script], shards=3)
    assert len(json.loads(cli("status", "--json", whole).stdout)["tasks"]) == 4
    with running_agent([CORE]), trainer():
        (task,) = client.wait(whole, timeout=120)
    assert (task["state"], task["exit_code"], task["reason"]) == ("failed", 3, "shard 1/3: exited with status 3: no")
    assert cli("run", "--device=cpu", "--resume", whole).returncode == 0
    assert client.wait(whole, timeout=0)[0]["state"] == "done"
    assert Path("ran.txt").read_text().split() == ["0/3", "1/3", "2/3", "1/3"]


def test_what_cannot_be_sharded_is_refused(paths, run_shard):
    write("edges.txt", "1 2\n")
    write("plain.py", "import freeride\n@freeride.task\ndef work(ctx):\n    ctx.output('out.txt').write('all')\n")
    for words, shards, complaint in (
        (["pagerank", "edges.txt", "--out=r.csv"], 2, "pagerank cannot be sharded"),
        (["plain.py:work"], 2, "never reads ctx.shard"),
        *(([["true"]], shards, "from 1 to 1,000") for shards in (0, 1001, 2.0)),
    ):
        with pytest.raises(FreeRideError, match=complaint):
            Client().submit(*words, shards=shards)
    assert not paths.state.exists()
    with pytest.raises(FreeRideError, match=r"never read ctx\.shard"):
        run_shard(0, 2, "plain.py:work")
    with pytest.raises(FreeRideError, match="no task has the id"):
        Client().wait("s" + "0" * 14)


def test_a_join_that_is_cut_short_is_done_again_without_the_steps(run_shard, monkeypatch, capsys):
    Path("go").touch()
    run_shard(1, 2, NUMBERS, "out.txt", 5)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(shutil, "copyfileobj", lambda *_: exit(143))
        run_shard(0, 2, NUMBERS, "out.txt", 5)
    assert not Path("out.txt").exists()
    capsys.readouterr()
    for _ in range(2):
        run_shard(0, 2, NUMBERS, "out.txt", 5)
        assert Path("out.txt").read_text().split() == list("01234")
    assert (capsys.readouterr().out, hidden_files()) == ("", [])


def test_a_part_that_was_damaged_after_it_was_handed_in_is_not_joined(run_shard):
    Path("go").touch()
    run_shard(1, 2, NUMBERS, "out.txt", 6)
    (part,) = Path().glob(".*.shards/1")
    part.write_bytes(bytes(part.stat().st_size))
    with pytest.raises(FreeRideError, match=r"shard 1's part .* damaged"):
        run_shard(0, 2, NUMBERS, "out.txt", 6)
    assert not Path("out.txt").exists()


def test_json_lines_keep_their_order_and_numbers_and_a_changed_input_is_refused(run_shard):
    source = """
        import freeride
        from pathlib import Path
        from freeride.tasks.language import records

        @freeride.task
        def shout(ctx):
            def run(rows):
                for row in rows:
                    row.result = {"text": row.text.upper()}
            records.process(ctx, Path("in.jsonl"), "text", Path("out.jsonl"), lambda window: [window], run)
    """
    task, lines = f"{write('shout.py', source)}:shout", '{"text": "a"}\n\nbroken\n{"text": "b"}\n'
    write("in.jsonl", lines)
    for index in (3, 0, 1):  # more shards than lines
        run_shard(index, 4, task)
    write("in.jsonl", '{"text": "new"}\n' + lines)
    with pytest.raises(FreeRideError, match="has changed since the first shard began"):
        run_shard(2, 4, task)
    write("in.jsonl", lines)
    run_shard(2, 4, task)
    written = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [(line["id"], line.get("text")) for line in written] == [(1, "A"), (None, None), (4, "B")]
    assert written[1]["error"] == list(records.read(Path("in.jsonl"), "text"))[1].result["error"]


def test_resize_shards_agree_on_names_and_never_take_results_for_inputs(run_shard, capsys):
    make_photos("a.jpg", "a.png", "b.png")
    for index in range(3):
        run_shard(index, 3, "resize", "photos", "--out=photos/small", "--size=8x8", "--format=png")
    assert sorted(os.listdir("photos/small")) == ["a.jpg.png", "a.png.png", "b.png"]
    assert capsys.readouterr().out.count("wrote 1 images") == 3


def test_classify_writes_one_table_though_a_shard_meets_a_broken_image(run_shard, one_torch_thread):
    import torch

    make_photos("a.png", "b.png", "c.png", "d.png")
    Path("photos/a.png").write_text("broken")
    torch.save(networks.build("resnet18", 2).state_dict(), "weights.pt")
    task = ["image-classify", "--model=resnet18", "--data=photos", "--weights=weights.pt", "--out=out.csv", "--size=32"]

    def first_column():
        return [line.split(",")[0] for line in Path("out.csv").read_text().splitlines()]

    with pytest.raises(FreeRideError, match="1 broken image"):
        run_shard(0, 2, *task)
    run_shard(1, 2, *task)
    assert first_column() == ["file", "b.png", "c.png", "d.png"]
    make_photos("a.png")
    run_shard(0, 2, *task)
    assert (first_column()[0], sorted(first_column()[1:])) == ("file", ["a.png", "b.png", "c.png", "d.png"])
    assert hidden_files() == []


def test_shards_must_share_one_watermark(run_shard):
    make_photos("a.png", "b.png")
    task = "resize", "photos", "--out=small", "--size=8x8", "--watermark=logo.png"
    shutil.copy("photos/a.png", "logo.png")
    run_shard(0, 2, *task)
    shutil.copy("photos/b.png", "logo.png")
    with pytest.raises(FreeRideError, match=r"logo\.png has changed since the first shard began"):
        run_shard(1, 2, *task)
