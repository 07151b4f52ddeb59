"""What a submitter gives either reaches the task, or is refused at once."""

import os
import shlex
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from freeride import Client, FreeRideError
from freeride.agents.temporary import running_agent
from tests.helpers import CORE, LEDGER, cli, trainer, write

pytestmark = pytest.mark.lane("untimed")


def shell(script):
    freeride = f'freeride() {{ {shlex.quote(sys.executable)} -m freeride "$@"; }}; '
    return subprocess.run(["bash", "-c", freeride + script], capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_a_known_key_with_another_request_gives_the_first_id_and_a_warning(monkeypatch):
    client = Client()
    first = client.submit(["echo", "a"], key="k", env={"SEED": "1"})
    with warnings.catch_warnings(action="error"):
        assert client.submit(["echo", "a"], key="k", env={"SEED": "1"}) == first
    for difference, words, options in [
        ("command", ["echo", "b"], {}),
        ("priority", ["echo", "a"], {"priority": 1}),
        ("shards", ["echo", "a"], {"shards": 2}),
        ("variables", ["echo", "a"], {"env": {"SEED": "2"}}),
    ]:
        with pytest.warns(UserWarning, match=f"{first}.*differs in its {difference}:"):
            assert client.submit(words, key="k", **options) == first
    monkeypatch.chdir("/")
    again = cli("submit", "--key=k", "--", "echo", "a")
    assert (again.returncode, again.stdout, len(again.stderr.splitlines())) == (0, first + "\n", 1)
    assert again.stderr.startswith("freeride: ") and "directory" in again.stderr


def test_a_task_makes_its_files_with_the_submitters_umask():
    client, usual = Client(), os.umask(0o077)
    try:
        ids = [client.submit(["touch", "command"]), client.submit(LEDGER, "function", 1)]
        retried, alone = (client.submit(["touch", name]) for name in ("retried", "alone"))
    finally:
        os.umask(usual)
    client.cancel(retried), client.retry(retried)
    assert cli("run", "--resume", alone, umask=0o022).returncode == 0
    with running_agent([CORE]), trainer():
        client.wait(*ids, retried, timeout=120)
    assert {stat.S_IMODE(os.stat(name).st_mode) for name in ("command", "function", "retried", "alone")} == {0o600}


@pytest.mark.parametrize(
    "script",
    [
        "freeride submit pagerank <(echo 1 2) --out ranks.csv",
        "echo 'print(1)' | freeride submit -- python -",
        "echo 1 2 | freeride submit -- sort -",
    ],
)
def test_input_from_a_shells_pipe_is_refused(script, paths):
    result = shell(script)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert "save it to a file" in result.stderr
    assert not paths.state.exists()


@pytest.mark.parametrize(
    "words",
    [
        ["cat", "/dev/stdin"],
        ["cat", "/proc/self/fd/11"],
        ["dd", "if=/dev/fd/63"],
        ["python3.11", "-u", "-", "argument"],
        ["env", "A=1", "python"],
        ["bash"],
        ["sh", "-s", "argument"],
    ],
)
def test_a_command_that_needs_the_submitters_descriptors_is_refused(words):
    with pytest.raises(FreeRideError, match="save it to a file"):
        Client().submit(words)


def test_commands_that_need_no_input_are_still_accepted():
    for words in (["tee", "/dev/stdout", "/dev/fd/2"], ["sh", "-c", "echo 1 | sh -"], [sys.executable, "--version"]):
        Client().submit(words)
    looped = shell("printf 'a\\nb\\n' | while read name; do freeride submit -- sort -o - $name; done")
    assert len(looped.stdout.split()) == 2
    assert "does not reach the task" in looped.stderr


def test_the_longest_argument_that_is_accepted_can_be_run():
    client, longest = Client(), "x" * (32 * os.sysconf("SC_PAGE_SIZE") - 1)
    for words, variables in [
        (["true", longest + "x"], {}),
        (["true", "é" * (len(longest) // 2 + 1)], {}),
        (["true"], {"A": longest}),
        (["true", *[""] * (os.sysconf("SC_ARG_MAX") // 9)], {}),
    ]:
        with pytest.raises(FreeRideError, match="pass large inputs as files"):
            client.submit(words, env=variables)
    with pytest.raises(FreeRideError, match="no program can be given"):
        client.submit(["true", "\ud800"])
    assert cli("run", "--resume", client.submit(["true", longest])).returncode == 0


def test_a_users_own_program_may_have_a_daemons_name():
    Path("bin").mkdir()
    for name in ("batch", "srun", "bin/at", "bin/docker", "time", "RUN"):
        Path(write(name, "#!/bin/sh\n")).chmod(0o755)
    on_path = {"PATH": f"{Path('bin').resolve()}:{os.defpath}"}
    own = [["./batch"], [Path("srun").resolve()], ["nice", "./batch"], ["sh", "-c", "true; ./batch"], ["at"]]
    for words in [*own, ["./time", "batch"], ["./RUN", "ssh"]]:
        Client().submit(words, env=on_path)
    for words in (["batch"], ["docker"], ["bin/docker"], ["/usr/bin/at"], ["/usr/bin/env", "docker"]):
        with pytest.raises(FreeRideError, match="would escape the gate"):
            Client().submit(words, env=on_path)
