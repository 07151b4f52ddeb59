"""`submit --each`, with no agent: the test does the looking, and `run --resume` the running."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from freeride import Client, FreeRideError
from freeride.agents import watch_threads
from freeride.agents.store_worker import StoreWorker
from freeride.store import contents, held_paths, runs, watches
from freeride.store.queue import Store
from freeride.store.records import State
from freeride.store.watcher import Watcher
from tests.cli.in_process import freeride, resume
from tests.helpers import eventually, write

pytestmark = pytest.mark.lane("untimed")

READ = 'cat "$1"/weights "$1"/inner/more >> read'
_AGES = itertools.count(1_000_000)


@pytest.fixture
def store(paths):
    return Store(paths.state)


def save(path):
    """Each checkpoint is newer than the last."""
    Path(path, "inner").mkdir(parents=True)
    modified_s = next(_AGES)
    for name, text in (("weights", Path(path).name), ("inner/more", "\n")):
        Path(path, name).write_text(text)
        os.utime(Path(path, name), (modified_s, modified_s))


def watch(script=READ, each="ckpt/step-*", settle=0, **options):
    return Client().submit(["sh", "-c", script, "_", "{}"], each=each, settle=settle, **options)


def look(store, watch_id, times=2):
    with contextlib.closing(Watcher.claim(store, watch_id)) as watcher:
        for _ in range(times):
            watcher.look()


def tasks(store, watch_id):
    return [store.read(task_id) for task_id in store.parts(watch_id)]


def fates(store, watch_id):
    return [(task.request.watched.path, task.reason or task.state) for task in tasks(store, watch_id)]


def test_each_path_runs_once_and_the_oldest_first(store):
    for name in ("step-9", "step-10", "step-2", "other"):
        save(f"ckpt/{name}")
    watch_id = watch()
    assert resume(watch_id).returncode == 0
    save("ckpt/step-1")
    assert resume("--all").returncode == resume(watch_id).returncode == 0
    assert Path("read").read_text().split() == ["step-9", "step-10", "step-2", "step-1"]
    assert (store.listed("held"), list(store.root.glob("tasks/*/held"))) == (set(), [])
    whole, *parts = json.loads(freeride("status", "--json", watch_id).stdout)["tasks"]
    assert (whole["state"], whole["reason"]) == ("queued", "watching ckpt/step-*: 4 done")
    assert [(part["name"], part["shard_of"]) for part in parts[:1]] == [("sh ckpt/step-9", watch_id)]


def test_a_path_gets_its_task_only_once_it_has_a_file_and_has_stopped_changing(store, monkeypatch):
    watch_id, now_s = watch(settle="10s"), 0
    monkeypatch.setattr(time, "monotonic_ns", lambda: now_s * 10**9)
    Path("ckpt/step-1/inner").mkdir(parents=True)
    changes = {20: "a", 29: "ab", 38: "abc"}
    with contextlib.closing(Watcher.claim(store, watch_id)) as watcher:
        assert Watcher.claim(store, watch_id) is None
        for now_s in range(49):
            if now_s in changes:
                Path("ckpt/step-1/inner/more").write_text(changes[now_s])
            watcher.look()
            assert len(store.parts(watch_id)) == (now_s >= 48)


def test_latest_skips_what_waits_and_lets_what_has_begun_finish(store):
    watch_id = watch(latest=True)
    save("ckpt/step-1")
    look(store, watch_id)
    with store.claim(store.parts(watch_id)[0]) as evicted:
        runs.prepare(evicted)
    for numbers in ([2], [3, 4]):
        for number in numbers:
            save(f"ckpt/step-{number}")
        look(store, watch_id)
    assert resume(watch_id).returncode == 0
    assert Path("read").read_text().split() == ["step-1", "step-4"]
    skipped = [f"skipped: ckpt/step-{number} is older than ckpt/step-4" for number in (2, 3)]
    assert [fate for _, fate in fates(store, watch_id)] == ["done", *skipped, "done"]
    assert Client().logs(watch_id) == f"[ckpt/step-2]\n{skipped[0]}\n\n[ckpt/step-3]\n{skipped[1]}\n"


@pytest.mark.parametrize("where", ["beside the queue", "on another file system", "with no hard links"])
def test_a_checkpoint_that_is_rotated_away_is_still_read_whole(store, where, monkeypatch, request):
    top = Path("run").resolve()
    if where == "on another file system":
        top = Path(tempfile.mkdtemp(dir="/dev/shm"))
        request.addfinalizer(lambda: shutil.rmtree(top))
        if top.stat().st_dev == Path().stat().st_dev:
            pytest.skip("/dev/shm is not a file system of its own")
    if where == "with no hard links":
        monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    save(checkpoint := top / "ckpt/step-1")
    (checkpoint / "alias").symlink_to(checkpoint / "weights")
    script = f'stat -c %h "$1"/weights > links; ls -A {top}/ckpt > seen; rm -r {checkpoint}; cat "$1"/alias > read'
    assert resume(watch(f'{script}; {READ}; echo "$1" > given', each=top / "ckpt/step-*")).returncode == 0
    assert Path("read").read_text() == "step-1step-1\n"
    assert int(Path("links").read_text()) == (1 if where == "with no hard links" else 2)
    assert Path("given").read_text().endswith("/ckpt/step-1\n")
    assert Path("seen").read_text() == "step-1\n"  # the trainer's own folder has nothing of ours
    assert list(top.rglob("*")) == [top / "ckpt"]


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


def test_a_copy_leaves_room_for_the_trainer(store, monkeypatch):
    save("ckpt/step-1")
    os.truncate("ckpt/step-1/weights", shutil.disk_usage(".").free // 2)  # it takes no space
    monkeypatch.setattr(os, "link", refusing(errno.EXDEV))
    assert "too little room for a copy" in resume(watch()).stderr
    assert list(store.root.glob("tasks/*/held")) == []


def test_a_path_that_is_removed_before_its_turn_is_named_as_skipped(store):
    for number in range(1, 5):
        save(f"ckpt/step-{number}")
    watch_id = watch()
    shutil.rmtree("ckpt/step-1")  # before anyone has looked
    look(store, watch_id)
    shutil.rmtree("ckpt/step-2")
    Path("ckpt/step-3/weights").unlink()  # the trainer died as it removed it
    look(store, watch_id)
    shutil.rmtree("ckpt/step-4")  # between the last look and the start
    assert resume(*store.parts(watch_id)[2:]).returncode == 0
    assert resume(watch_id).returncode == 0
    names = ["ckpt/step-1", "ckpt/step-2", "part of ckpt/step-3", "ckpt/step-4"]
    assert [fate for _, fate in fates(store, watch_id)] == [f"skipped: {n} was removed before its turn" for n in names]
    assert not Path("read").exists()
    save("ckpt/step-2")
    assert resume(watch_id).returncode == 0
    assert Path("read").read_text() == "step-2\n"


def test_a_removal_that_begins_while_the_links_are_made_skips_the_path(store, monkeypatch):
    save("ckpt/step-1")
    watch_id, link = watch(), os.link
    look(store, watch_id)

    def link_and_remove(*arguments, **options):
        link(*arguments, **options)
        shutil.rmtree("ckpt/step-1")

    monkeypatch.setattr(os, "link", link_and_remove)
    assert resume(watch_id).returncode == 0
    assert (tasks(store, watch_id)[0].is_skipped, Path("read").exists()) == (True, False)


def test_a_path_that_changes_after_it_settled_is_read_once_it_has_settled_again(store):
    save("ckpt/step-1")
    watch_id = watch()
    look(store, watch_id)
    Path("ckpt/step-1/inner/more").write_text(" and the last rank\n")
    assert resume(watch_id).returncode == resume(watch_id).returncode == 0
    first, second = tasks(store, watch_id)
    assert ("changed again" in first.reason, second.state) == (True, State.DONE)
    assert Path("read").read_text() == "step-1 and the last rank\n"


def test_a_file_that_is_overwritten_while_it_is_read_fails_its_task():
    save("ckpt/step-1")
    result = resume(watch(f"echo new > ckpt/step-1/weights; {READ}"))
    assert (result.returncode, "ckpt/step-1 was written to while the task read it" in result.stderr) == (1, True)


def test_what_a_command_writes_beside_its_path_is_not_lost(store):
    for number in (1, 2, 3):
        save(f"ckpt/step-{number}")
    script = """mkdir "$1"/eval; echo in > "$1"/eval/scores; echo beside > "$1".json
                case $1 in *2) rm -r ckpt/step-2;; *3) exit 1;; esac"""
    watch_id = watch(script)
    resume(watch_id)
    look(store, watch_id)
    _, rotated, failed = (store.directory(task_id) / "files" for task_id in store.parts(watch_id))
    assert sorted(os.listdir("ckpt")) == ["step-1", "step-1.json", "step-2.json", "step-3"]
    for folder in (Path("ckpt/step-1"), rotated / "ckpt/step-2", failed / "ckpt/step-3"):
        assert (folder / "eval/scores").read_text() == "in\n"


def test_paths_stay_text(store):
    names = ["a b", "-n", "$(touch run)", "'; touch run; '", "{}", "new\nline", "caf\udce9", "\x1b[2J", "[x]"]
    for name in names:
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_bytes(os.fsencode(name))
    as_argument = watch('cat "$1" >> read; printf / >> read', each="in/*")
    Path("in/plain").write_text("plain")
    in_code = Client().submit(["sh", "-c", "cat {} >> coded"], each="in/*", settle=0)
    assert resume(as_argument).returncode == 0
    assert sorted(os.fsdecode(Path("read").read_bytes()).split("/")[:-1]) == sorted([*names, "plain"])
    assert resume(in_code).stderr.count("give {} as an argument of its own") == len(names) - 1
    assert (sorted(Path("coded").read_text()), Path("run").exists()) == (sorted("-nplain"), False)
    assert "\x1b" not in freeride("status").stdout + freeride("status", in_code).stdout


def test_a_function_gets_a_file_from_within_a_checkpoint():
    save("ckpt/step-1")
    source = """
        import freeride, pathlib
        @freeride.task
        def score(ctx, path: str):
            pathlib.Path("read").write_text(f"{path} {pathlib.Path(path).read_text()}")
    """
    watch_id = Client().submit(write("job.py", source) + ":score", "{}", each="ckpt/*/weights", settle=0)
    assert resume(watch_id).returncode == 0
    assert Path("read").read_text().endswith("/ckpt/step-1/weights step-1")


class Died(BaseException):
    pass


@pytest.mark.parametrize("failure", [Died, OSError])
def test_a_watcher_that_is_cut_short_at_any_write_leaves_one_task_for_each_path(paths, store, failure, monkeypatch):
    save("ckpt/step-1"), save("ckpt/step-2")
    for allowed in itertools.count():
        shutil.rmtree(paths.state, ignore_errors=True)
        watch_id, writes = watch(), itertools.count()

        def sync(_, writes=writes, allowed=allowed):
            if next(writes) == allowed:
                raise failure

        with monkeypatch.context() as patch, contextlib.suppress(Died):
            patch.setattr(os, "fsync", sync)
            look(store, watch_id)
        look(store, watch_id)
        assert fates(store, watch_id) == [("ckpt/step-1", "queued"), ("ckpt/step-2", "queued")]
        assert store.listed("open") == set(store.parts(watch_id)) == set(store.newest_ids(9))
        if next(writes) <= allowed:
            break
    assert allowed > 10


def test_one_id_serves_cancel_wait_and_retry(store):
    client = Client()
    save("ckpt/step-1")
    watch_id = watch(env={"TOKEN": "s3cret"}, key="evaluate")
    assert watch(env={"TOKEN": "s3cret"}, key="evaluate") == watch_id
    with pytest.warns(UserWarning, match="differs in its --each, --settle or --latest"):
        watch(key="evaluate", latest=True)
    with pytest.raises(TimeoutError, match="still to get a task"):
        client.wait(all=True, timeout=0)
    resume(watch_id)
    assert client.wait(all=True, timeout=0) == []
    with pytest.raises(TimeoutError, match="watching ckpt/step-"):
        client.wait(watch_id, timeout=0)
    save("ckpt/step-2")
    look(store, watch_id)
    assert freeride("cancel", watch_id).returncode == 0
    save("ckpt/step-3")
    assert resume("--all").returncode == 0
    (whole,) = client.wait(watch_id)
    assert (whole["state"], whole["reason"]) == ("cancelled", "watched ckpt/step-*: 1 cancelled, 1 done")
    assert not any(b"s3cret" in path.read_bytes() for path in store.root.rglob("*") if path.is_file())
    client.retry(watch_id)
    assert resume("--all").returncode == 0
    assert Path("read").read_text().split() == ["step-1", "step-2", "step-3"]


def test_a_task_that_is_made_while_its_watch_is_being_cancelled_is_cancelled_too(store, monkeypatch):
    save("ckpt/step-1")
    watch_id, choose = watch(), held_paths.choose_folder
    monkeypatch.setattr(held_paths, "choose_folder", lambda *given: Client().cancel(watch_id) and choose(*given))
    look(store, watch_id)
    assert fates(store, watch_id) == [("ckpt/step-1", "cancelled")]


def test_a_folder_that_is_slow_to_list_holds_up_neither_the_queue_nor_another_watch(store, monkeypatch):
    save("stalled/step-1"), save("ckpt/step-1")
    stalled, other = watch(each="stalled/*"), watch()
    is_stalled, is_mended, listing = threading.Event(), threading.Event(), contents.of

    def slow_listing(path):
        if "stalled" in path.parts:
            is_stalled.set()
            is_mended.wait()
        return listing(path)

    monkeypatch.setattr(contents, "of", slow_listing)
    monkeypatch.setattr(watch_threads, "LONGEST_REST_S", 0.05)
    workers = [StoreWorker(store), StoreWorker(store)]
    try:
        eventually(lambda: [worker.scan() for worker in workers] and is_stalled.is_set() and store.parts(other))
        plain = Client().submit(["true"])
        assert plain in [record.id for record, _ in workers[0].scan()[0].tasks]
        is_mended.set()
        eventually(lambda: store.parts(stalled))
    finally:
        is_mended.set()
        Client().cancel(all=True)
    assert (len(store.parts(stalled)), len(store.parts(other))) == (1, 1)


def test_the_limits(store, monkeypatch):
    monkeypatch.setattr(watches, "MAX_PATHS", 2)
    monkeypatch.setattr(watches, "MAX_WATCHES", 1)
    save("ckpt/step-1"), save("ckpt/step-2")
    watch_id = watch()
    with pytest.raises(FreeRideError, match="1 watches, which is its limit"):
        watch()
    look(store, watch_id)
    save("ckpt/step-3")
    with pytest.raises(FreeRideError, match="matches more than 2 paths"):
        watch()
    shutil.rmtree("ckpt/step-1")
    look(store, watch_id)
    assert "it has made 2 tasks, which is the limit" in freeride("status", watch_id).stdout
    assert "cannot go on" in freeride("wait", "--all").stderr
    with pytest.raises(FreeRideError, match="more than 3 files and folders"):
        contents.of(Path("ckpt/step-2"), most_entries=3)


@pytest.mark.parametrize(
    ("words", "options", "advice"),
    [
        (["cat"], {"each": "a*"}, "needs {} in an argument"),
        (["cat", "{}"], {"latest": True}, "go with --each"),
        (["cat", "{}"], {"each": "a*", "shards": 2}, "cannot be sharded"),
        (["cat", "{}"], {"each": "a*", "settle": "soon"}, "not a duration"),
        (["cat", "{}"], {"each": "a*", "settle": "2d"}, "at most 1d"),
        (["cat", "{}"], {"each": ""}, "takes a pattern"),
        (["cat", "{}"], {"each": "a\0*"}, "takes a pattern"),
        (["cat", "{}"], {"each": "a*/../b"}, "does not name the paths"),
        (["cat", "{}"], {"each": "a/**"}, "does not name the paths"),
        (["no-such-program", "{}"], {"each": "a*"}, "no such command"),
    ],
)
def test_mistakes_are_refused(words, options, advice):
    with pytest.raises(FreeRideError, match=advice):
        Client().submit(words, **options)


def test_a_pattern_that_the_shell_has_expanded_gets_a_warning_and_nothing_runs_after_a_watch():
    with pytest.warns(UserWarning, match="did the shell expand it"):
        watch_id = watch(each="ckpt/step-1")
    with pytest.raises(FreeRideError, match="never done"):
        Client().submit([sys.executable, "--version"], after=watch_id)
