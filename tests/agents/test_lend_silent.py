"""`--lend-silent`, against the stand-in driver. test_idle_time_gpu.py uses a GPU."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from freeride import Client
from freeride.agents.policy.budget import Budget
from freeride.agents.silences import EMPTYING_QUEUES_NS, Silences
from freeride.agents.temporary import running_agent
from freeride.bus import native
from freeride.bus.iterations import MOST_LENT_PPM
from freeride.bus.page import Page, Role
from freeride.hooks.iterations import Iterations
from freeride.system import binaries
from freeride.system.paths import make_private
from tests.helpers import PROGRAMS, Obeying, cli, eventually, task_status

pytestmark = pytest.mark.lane("untimed")
USER = [sys.executable, str(PROGRAMS / "stand_in_user.py")]
MS = 10**6


class Rig:
    """The agent's part is played by the test, so that it decides when a silence is looked for."""

    def __init__(self, paths, gpu, stack):
        make_private(paths.live)
        self._paths, self._stack = paths, stack
        self.page = Page.create(paths.page(gpu))
        self.silences = Silences(self.page, 50 * MS)

    def start(self):
        guard = {"LD_PRELOAD": str(binaries.GUARD_LIBRARY), "FREERIDE_GUARD": str(self._paths.live)}
        program = self._stack.enter_context(Obeying(environment=guard | {"FREERIDE_GUARD_SILENCE": "1"}))
        program.do("compute(0)")
        eventually(lambda: program.process.pid in self.page.program_pids())
        return program

    def is_lent(self):
        self.silences.find_programs()
        self.silences.look(time.monotonic_ns())
        return self.page.open_bubble() is not None

    def stays_unlent(self):
        time.sleep(0.2)
        return not self.is_lent()


@pytest.fixture
def rig(stand_in_gpu, paths):
    with contextlib.ExitStack() as stack:
        yield Rig(paths, stand_in_gpu, stack)


def test_any_launch_or_copy_has_closed_the_silence_by_the_time_it_returns(rig):
    program = rig.start()
    calls = [
        "compute(0)",
        "compute(0, new_stream())",
        "driver.cuMemcpyHtoDAsync_v2(values, values, c_size_t(0), None)",
        "driver.cuMemcpyPeerAsync(0, 0, 0, 0, 0, None)",
        "driver.cuLaunchGrid()",
    ]
    for call in calls:
        eventually(rig.is_lent)
        assert program.do(call) == "0"
        assert rig.page.open_bubble() is None
    assert [bubble.is_silence for bubble in rig.page.bubbles_since(0)] == [True] * len(calls)
    assert rig.page.fields.silent_total_ns == rig.page.fields.bubble_total_ns > 0


def test_the_guard_sees_every_launch_and_copy_that_the_gate_holds():
    def queueing_calls(library):
        names = subprocess.check_output(["nm", "-D", "--defined-only", "--format=just-symbols", library], text=True)
        kinds = ("Launch", "cpy", "Memset", "Prefetch", "Decompress", "Upload")
        return {name for name in names.split() if any(kind in name for kind in kinds) and "Node" not in name}

    assert queueing_calls(binaries.GUARD_LIBRARY) == queueing_calls(binaries.GATE_LIBRARY) != set()


@pytest.mark.parametrize("stream", ["None", "new_stream()"])
def test_a_host_that_runs_ahead_is_not_silent_until_its_gpu_is(rig, stream):
    program = rig.start()
    launched_ns = time.monotonic_ns()
    program.do(f"compute(0.4, {stream})")
    eventually(rig.is_lent)
    assert rig.page.open_bubble().open_ns >= launched_ns + 450 * MS


def test_a_capture_is_not_spoiled_and_a_destroyed_stream_is_not_asked_about(rig):
    program = rig.start()
    program.do("driver.cuStreamBeginCapture_v2(captured := new_stream(), 0), globals().update(captured=captured)")
    assert rig.stays_unlent()
    assert program.do("driver.cuStreamEndCapture(captured, byref(c_void_p()))") == "0"
    program.do("driver.cuStreamDestroy_v2(captured)")
    program.do("compute(0)")
    eventually(rig.is_lent)
    assert program.do("compute(0)") == "0"


def test_a_gpu_is_silent_only_while_all_of_its_living_programs_are(rig):
    idle, busy = rig.start(), rig.start()
    busy.do("compute(1000)")
    assert rig.stays_unlent()
    busy.process.kill()
    eventually(rig.is_lent)

    idle.do("os.fork() or time.sleep(3) or os._exit(0)")  # as a data loader's worker outlives its trainer
    idle.process.kill()
    idle.process.wait()
    assert not rig.is_lent() and not rig.silences.has_programs


def test_nothing_is_lent_beside_a_trainer_whose_launches_are_not_seen(rig):
    rig.start()
    eventually(rig.is_lent)
    attached = Page(rig.page.path)
    attached.claim(Role.TRAINER)
    attached.fields.trainer_pid = os.getpid()
    assert rig.stays_unlent()


def test_a_silent_program_finds_the_next_agent(rig):
    program = rig.start()
    rig.page = Page.create(rig.page.path)
    rig.silences = Silences(rig.page, 50 * MS)
    eventually(rig.is_lent)
    program.do("compute(0)")
    assert rig.page.open_bubble() is None


def test_the_budget_finds_harm_to_a_program_that_marks_no_iterations(page):
    """The work after a silence takes a fifth longer if that was lent."""
    silences, budget, guard = Silences(page, 1), Budget(0.01), Page(page.path)
    guard.claim(native.FIRST_PROGRAM_LOCK)
    program = guard.fields.programs[0]
    program.pid, program.idle_since_ns, page.fields.lent_ppm = 1, 1, MOST_LENT_PPM
    silences.find_programs()
    unlent_count = 0
    for _ in range(150):
        assert eventually(lambda: silences.look(time.monotonic_ns()))
        silences.look(later_ns := time.monotonic_ns() + EMPTYING_QUEUES_NS)
        is_lent = page.fields.control_until_ns < later_ns
        unlent_count += not is_lent
        guard.end_silence()
        work_ns = 1200 if is_lent else 1000
        program.idle_since_ns = page.bubbles_since(page.fields.bubble_count - 1)[0].close_ns + work_ns
    for iteration in page.iterations_between(0, page.fields.iteration_count):
        budget.add(iteration)
    assert unlent_count in (1, 2)
    assert budget.estimate.slowdown == pytest.approx(0.2, abs=0.01) and budget.lent_ppm < MOST_LENT_PPM // 10


@pytest.mark.parametrize("has_short_waits", [False, True])
def test_a_control_iteration_that_is_far_off_stops_no_task_in_a_rare_long_wait(page, has_short_waits):
    """Many steps lie between an RL trainer's waits. Supervisors stop their tasks when a control is forecast."""
    silences, iterations, guard = Silences(page, 1), Iterations(), Page(page.path)
    page.fields.lent_ppm = MOST_LENT_PPM
    for number in (1, 2, 3):
        page.fields.bubble_total_ns += MS if has_short_waits or number == 1 else 0
        iterations.mark(page, number, time.monotonic_ns(), None)
    assert bool(page.fields.control_at_bubble_ns) == has_short_waits
    guard.claim(native.FIRST_PROGRAM_LOCK)
    guard.fields.programs[0] = 1, 1
    silences.find_programs()
    page.fields.marks_iterations = 1
    assert silences.look(time.monotonic_ns()) and page.fields.control_at_bubble_ns == 0


@pytest.mark.slow
@pytest.mark.parametrize("option_is_the_agents", [False, True])
def test_a_task_runs_in_the_silence_of_a_launched_program(stand_in_gpu, paths, option_is_the_agents):
    client, option = Client(), ["--lend-silent", "100ms"]
    task_id = client.submit([*USER, "computes", 500, 20])
    with contextlib.ExitStack() as stack:
        agent = stack.enter_context(running_agent([stand_in_gpu], *option)) if option_is_the_agents else None
        launch = ["-m", "freeride", "launch", *([] if agent else option), "--", sys.executable]
        program = stack.enter_context(Obeying(launch))
        program.do("compute(0)")
        eventually(lambda: task_status(client, task_id)["used_s"] > 0.2)
        (device,) = client.status()["devices"]
        assert device["trainer"] and device["guarded"] and device["max_slowdown"] == 0.01

        page = Page(paths.page(stand_in_gpu))
        if agent:
            agent.process.send_signal(signal.SIGSTOP)
            stack.callback(agent.process.send_signal, signal.SIGCONT)
        program.do("compute(1000)")
        assert page.owner == native.NOBODY and page.open_bubble() is None
        if agent:
            agent.process.send_signal(signal.SIGCONT)
        total = eventually(lambda: (found := _reported()) and found["silent_s"] and found)
        assert total["silent_s"] == total["bubble_s"] > total["used_s"] > 0
        assert "was silence" in cli("report").stdout
        client.cancel(task_id)


def _reported():
    report = cli("report", "--json")
    return report.returncode == 0 and json.loads(report.stdout)["total"]


@pytest.mark.slow
def test_profile_shows_silence_as_a_kind_of_its_own(stand_in_gpu):
    result = cli("profile", "--json", "--", *USER, "alternates", 9, 0.05, 0.45)
    (device,) = json.loads(result.stdout)["devices"]
    (kind,) = device["kinds"]
    assert (kind["kind"], kind["share"]) == ("silent", pytest.approx(device["bubble_share"], rel=1e-12))
    assert 0 < kind["median_ms"] <= kind["longest_ms"] and kind["count"] >= 3


def test_without_the_option_the_guard_starts_no_thread_and_wraps_no_copy(stand_in_gpu):
    with running_agent([stand_in_gpu]), Obeying(["-m", "freeride", "launch", "--", sys.executable]) as program:
        program.do("compute(0)")
        names = program.do("[open(f'/proc/self/task/{each}/comm').read() for each in os.listdir('/proc/self/task')]")
        assert "freeride-silent" not in names
        address = "ctypes.cast({}.cuMemcpyPeer, c_void_p).value"
        assert program.do(address.format("driver")) != program.do(address.format("ctypes.CDLL(None)"))


@pytest.mark.parametrize(("text", "words"), [("soon", "is not a duration"), ("1ms", "50ms or more")])
def test_a_bad_duration_is_refused(text, words):
    result = cli("launch", "--lend-silent", text, "--", "true")
    assert result.returncode != 0 and words in result.stderr
