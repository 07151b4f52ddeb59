"""A deeper schedule takes its memory from side tasks, through the guard."""

import sys

import pytest

from bench.harness.supervised import Supervised
from freeride.bus.page import Page
from freeride.system import binaries
from freeride.system.paths import make_private
from freeride.system.processes import Child
from tests.helpers import PROGRAMS, eventually, is_gone

pytestmark = pytest.mark.lane("untimed")


@pytest.mark.parametrize(("is_guarded", "expected_cap"), [(True, 14), (False, 2)])
def test_only_under_the_guard_does_a_plan_count_on_a_side_tasks_memory(
    stand_in_gpu, paths, tmp_path, is_guarded, expected_cap
):
    """Of 80 GiB, the task holds 60 and 8 are headroom. A further micro-batch counts as 5."""
    make_private(paths.live)
    page, holder = Page.create(paths.page(stand_in_gpu)), [sys.executable, PROGRAMS / "stand_in_user.py", "holds", 60]
    guard = {"LD_PRELOAD": str(binaries.GUARD_LIBRARY), "FREERIDE_GUARD": str(paths.live)} if is_guarded else {}
    with Supervised(page, 1, holder, tmp_path / "log", FREERIDE_GATED="0") as task:
        assert eventually(task.output) == "0\n"
        with Child([PROGRAMS / "deeper_schedule.py"], guard, talks=True) as trainer:
            assert int(trainer.process.stdout.readline()) == expected_cap
            assert not is_gone(task.pid)
            print(file=trainer.process.stdin, flush=True)
            assert trainer.process.wait() == 0, trainer.output()
        assert is_gone(task.pid) == is_guarded
