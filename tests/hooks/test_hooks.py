"""freeride.bubble() and attach() in a process of their own, where they can do no harm to the next test."""

import subprocess
import sys
import textwrap

import pytest

from freeride.agents.temporary import running_agent
from freeride.bus.page import Page
from freeride.client import Client
from freeride.system.processes import Child
from tests.helpers import CORE, cli, eventually


def run_trainer(source):
    prelude = f"import os, sys, time, freeride\nCORE = {CORE!r}\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)


def bubbles(client):
    return client.status()["devices"][0]["bubbles"]


def test_importing_and_marking_waits_with_no_agent_leaves_no_trace(paths):
    result = run_trainer("""
        with freeride.bubble():
            freeride.step()
        print([name for name in ("torch", "cupy", "numpy") if name in sys.modules], len(os.listdir("/proc/self/task")))
    """)
    assert (result.stdout, result.stderr) == ("[] 1\n", "")
    assert not paths.home.exists()


@pytest.mark.parametrize("arguments", ["'tpu:0'", "CORE, 'soon'", "CORE, float('nan')", "[]"])
def test_a_bad_argument_warns_once_and_never_raises(arguments):
    result = run_trainer(f"""
        for _ in range(3):
            with freeride.bubble({arguments}):
                print("trained")
    """)
    assert result.stdout == "trained\n" * 3
    assert len(result.stderr.splitlines()) == 1


def test_nested_waits_are_one_bubble_and_exceptions_pass(client):
    result = run_trainer("""
        try:
            with freeride.bubble(CORE), freeride.bubble(CORE, expected_s=1):
                raise KeyError
        except KeyError:
            print("passed")
    """)
    assert (result.stdout, bubbles(client)) == ("passed\n", 1)


def test_a_forked_child_lends_nothing(client):
    result = run_trainer("""
        for _ in range(2):
            with freeride.bubble(CORE):
                if os.fork() == 0:
                    with freeride.bubble(CORE):
                        sys.exit()
                print(os.wait()[1])
    """)
    assert (result.stdout, bubbles(client)) == ("0\n0\n", 2)


def test_disable_makes_every_hook_inert(client, monkeypatch):
    monkeypatch.setenv("FREERIDE_DISABLE", "1")
    result = run_trainer("""
        with freeride.bubble(CORE):
            print(freeride.attach(object()).reason)
    """)
    assert (result.stdout, bubbles(client)) == ("FREERIDE_DISABLE is set\n", 0)


def test_a_trainer_follows_a_change_of_directory(client):
    run_trainer("""
        for directory in ("elsewhere", os.environ["FREERIDE_DIR"]):
            os.environ["FREERIDE_DIR"] = directory
            with freeride.bubble(CORE):
                pass
    """)
    assert bubbles(client) == 1


def test_an_unknown_engine_gets_one_warning():
    result = run_trainer("""
        for _ in range(2):
            hooks = freeride.attach("not an engine")
            hooks.detach()
        print(hooks.active, hooks.reason)
    """)
    assert result.stdout.startswith("False attach() takes a DeepSpeed PipelineEngine")
    assert len(result.stderr.splitlines()) == 1


def test_an_unhooked_trainer_shows_in_the_status_of_an_agent_that_comes_later():
    source = "import freeride, sys; freeride.attach('no engine'); sys.stdin.read()"
    with Child(["-c", source], {"FREERIDE_DEVICE": CORE}, talks=True) as trainer, running_agent([CORE]):
        assert "not str" in eventually(lambda: Client().status()["devices"][0]["unhooked"])
        assert "unhooked" in cli("status").stdout
        trainer.close()
        assert Client().status()["devices"][0]["unhooked"] is None


def test_a_wait_that_is_usually_short_is_lent_when_it_stalls(agent, paths):
    run_trainer("""
        for seconds in [0] * 20 + [0.6]:
            with freeride.bubble(CORE):
                time.sleep(seconds)
    """)
    bubbles = Page(paths.page(CORE)).bubbles_since(0)
    assert len(bubbles) < 15
    assert bubbles[-1].close_ns - bubbles[-1].open_ns > 0.2e9


def test_step_gives_each_wait_of_a_loop_its_own_forecast(agent, paths):
    run_trainer("""
        for _ in range(3):
            freeride.step()
            for seconds in (0.005, 0.1):
                with freeride.bubble(CORE):
                    time.sleep(seconds)
    """)
    short, long = Page(paths.page(CORE)).bubbles_since(4)
    assert 4e6 < short.forecast_ns < 90e6 < long.forecast_ns
