import json
import os
from pathlib import Path

import pytest

from freeride.agents.temporary import running_agent
from freeride.bus import native
from freeride.bus.page import Page, Role
from freeride.cli import doctor
from freeride.system import binaries
from tests.helpers import cli, write

pytestmark = pytest.mark.lane("untimed")


def problems(**variables):
    result = cli("doctor", "--json", env=os.environ | variables)
    checks = json.loads(result.stdout)["checks"]
    found = {check["name"]: check["detail"] for check in checks if not check["ok"]}
    assert (result.returncode, [check["name"] for check in checks]) == (bool(found), list(doctor.CHECKS))
    return found


def test_a_sound_machine_has_no_problem_and_is_left_as_it_was(stand_in_gpu, paths):
    result = cli("doctor")
    assert (result.returncode, result.stdout.count(" ok "), paths.home.exists()) == (0, len(doctor.CHECKS), False)
    assert "version 580.0, for CUDA 13" in result.stdout


def test_a_machine_with_no_driver_has_no_problem_with_its_libraries():
    assert not problems().keys() & {"gate", "guard"}


@pytest.mark.parametrize(
    ("faults", "advice"),
    [
        ("old mig", {"driver": "upgrade it for CUDA 12", "MIG": "leave it out of --devices"}),
        ("exclusive", {"driver": "--sharing mps"}),
        ("no-memory", {"driver": "no memory figure"}),
    ],
)
def test_a_gpu_that_cannot_be_lent_is_named(stand_in_gpu, faults, advice):
    Path("nvml").write_text(faults)
    found = problems()
    assert found.keys() == advice.keys() and all(advice[name] in found[name] for name in found)


def test_the_agent_is_asked_about_time_slices_and_the_guard(stand_in_gpu, paths):
    with running_agent([stand_in_gpu]):
        page = Page(paths.page(stand_in_gpu))
        page.claim(Role.TRAINER)
        page.fields.time_slices = native.SLICES_IGNORED
        found = problems()
        assert "--sharing mps is the alternative" in found["time slices"] and "freeride launch" in found["guard"]
        page.fields.time_slices, page.fields.is_guarded = native.SLICES_WORK, 1
        assert problems() == {}


def test_an_old_framework_and_a_state_directory_that_cannot_be_used(stand_in_gpu, tmp_path):
    Path("deepspeed-0.9.5.dist-info").mkdir()
    write("deepspeed-0.9.5.dist-info/METADATA", "Name: deepspeed\nVersion: 0.9.5\n")
    found = problems(PYTHONPATH=f"{tmp_path}:{os.environ['PYTHONPATH']}", FREERIDE_STATE_DIR="/proc/state")
    assert found.keys() == {"frameworks", "locks"}
    assert "deepspeed 0.9.5 is older" in found["frameworks"] and "set FREERIDE_STATE_DIR" in found["locks"]


@pytest.mark.parametrize(("check", "library"), [("gate", "GATE_LIBRARY"), ("guard", "GUARD_LIBRARY")])
def test_a_library_that_does_not_load(check, library, tmp_path, monkeypatch):
    monkeypatch.setattr(binaries, library, tmp_path / write("cut-short.so", "ELF"))
    ok, detail = doctor.CHECKS[check]()
    assert not ok and "cut-short.so" in detail and "install FreeRide again" in detail
