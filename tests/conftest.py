import gc
import os
import shutil
import subprocess

import hypothesis
import pytest

from freeride.agents.temporary import running_agent
from freeride.bus.page import Page
from freeride.client import Client
from freeride.system import devices
from freeride.system.paths import Paths, make_private
from tests.helpers import CORE, ROOT, STAND_IN_GPU

gc.set_threshold(50_000)  # at the usual 700, collections take a quarter of the time to import torch and transformers

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")

LANES = {
    "untimed": "passes however slowly it runs, on any one core",
    "sleepy": "keeps to one core, mostly waits, and bears a few milliseconds of delay",
    "alone": "needs the machine to itself; the default",
}


def pytest_addoption(parser):
    meanings = "; ".join(f"{lane}: {meaning}" for lane, meaning in LANES.items())
    parser.addoption("--lane", choices=LANES, help=f"run only the tests in this lane ({meanings})")


def lane_of(item):
    (lane,) = item.get_closest_marker("lane", pytest.mark.lane("alone").mark).args
    if lane not in LANES:
        raise pytest.UsageError(f"{item.nodeid} is in no known lane: give one of {', '.join(LANES)}")
    return lane


def pytest_collection_modifyitems(config, items):
    if lane := config.getoption("lane"):
        config.hook.pytest_deselected(items=[item for item in items if lane_of(item) != lane])
        items[:] = [item for item in items if lane_of(item) == lane]
    if not devices.visible_gpus():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def paths(tmp_path, monkeypatch):
    """Every test has a FreeRide set-up and a working directory of its own."""
    for name in [name for name in os.environ if name.startswith("FREERIDE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FREERIDE_DIR", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    own = Paths.from_environment()
    yield own
    shutil.rmtree(own.live, ignore_errors=True)


@pytest.fixture
def page(paths):
    """A page with no agent behind it, whose next bubble goes to owner 1."""
    make_private(paths.live)
    made = Page.create(paths.page(CORE))
    made.fields.run_queue = 1
    yield made
    made.resign()


@pytest.fixture(scope="session")
def driver_dir(tmp_path_factory):
    """Holds the stand-ins for the CUDA driver, for its kernel module, and for NVML."""
    directory, sources = tmp_path_factory.mktemp("driver"), ROOT / "tests/stand_in"
    build = ["cc", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    driver = directory / "libcuda.so.1"
    subprocess.run([*build, "-Wl,-Bsymbolic,-soname,libcuda.so.1", sources / "driver.c", "-o", driver], check=True)
    subprocess.run([*build, sources / "linked.c", driver, "-o", directory / "liblinked.so"], check=True)
    subprocess.run([*build, sources / "kernel.c", "-o", directory / "libkernel.so"], check=True)
    shutil.copy(sources / "pynvml.py", directory)
    return directory


@pytest.fixture
def stand_in_gpu(driver_dir, tmp_path, monkeypatch):
    """The processes that the test starts see one GPU, of 80 GiB."""
    (tmp_path / "gpu").mkdir()
    monkeypatch.setenv("STAND_IN_MEMORY", str(tmp_path / "gpu"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_dir))
    monkeypatch.setenv("PYTHONPATH", str(driver_dir), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return STAND_IN_GPU


@pytest.fixture
def agent():
    with running_agent([CORE]) as child:
        yield child


@pytest.fixture
def client(agent):
    return Client()
