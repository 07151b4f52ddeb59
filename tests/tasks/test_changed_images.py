"""An image task must not go on from a checkpoint over files that are no longer the same."""

import os
from pathlib import Path

import pytest
import torch
from PIL import Image

from freeride import FreeRideError
from freeride.tasks.vision import networks
from tests.attempts import attempt_in_this_process as attempt

pytestmark = [pytest.mark.lane("untimed"), pytest.mark.usefixtures("one_torch_thread", "photos")]

RESIZE = "resize", "photos", "--out=small", "--size=4x4", "--format=png", "--watermark=logo.png"
CLASSIFY = "image-classify", "--data=photos", "--weights=weights.pt", "--size=32", "--batch=1", "--out=classes.csv"
TRAIN = "image-train", "--data=photos", "--steps=3", "--batch=4", "--size=32", "--out=trained.pt"


def paint(name, colour="black"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 40), colour).save(name)
    os.utime(name, (0, 0) if colour == "black" else None)  # a file system's clock may be too coarse for a test


def small_network(_name, classes):
    """Which network runs makes no difference here, and a real one takes seconds to save and load."""
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    network.add_module("fc", torch.nn.Linear(3, classes))
    return network


def save_weights():
    torch.save(small_network("", 2).state_dict(), "weights.pt")


@pytest.fixture
def photos(monkeypatch):
    monkeypatch.setattr(networks, "build", small_network)
    for name in ("photos/a/1.jpg", "photos/a/2.jpg", "photos/b/3.jpg", "photos/b/4.jpg", "logo.png"):
        paint(name)
    save_weights()


CHANGES = {
    "repainted": lambda: paint("photos/a/1.jpg", "red"),
    "removed": lambda: os.remove("photos/a/1.jpg"),
    "a twin in name": lambda: paint("photos/a/1.png"),
    "a new class": lambda: paint("photos/c/5.jpg"),
    "another class": lambda: os.rename("photos/a", "photos/c"),
    "another watermark": lambda: paint("logo.png", "red"),
    "other weights": save_weights,
}


@pytest.mark.parametrize(
    ("task", "change", "complaint"),
    [
        *[(task, "repainted", "1.jpg' has changed") for task in (RESIZE, CLASSIFY, TRAIN)],
        *[(task, "removed", "1.jpg' was removed") for task in (RESIZE, CLASSIFY)],
        *[(TRAIN, change, "added or removed") for change in ("removed", "a new class", "another class")],
        (RESIZE, "a twin in name", "1.jpg' needs another name"),
        (RESIZE, "another watermark", "logo.png has changed"),
        (CLASSIFY, "other weights", "weights.pt has changed"),
    ],
)
def test_a_change_to_what_the_checkpoint_has_used_is_refused(task, change, complaint):
    assert attempt(*task, at_step=2) == (False, 2)
    CHANGES[change]()
    with pytest.raises(FreeRideError, match=complaint):
        attempt(*task)


@pytest.mark.parametrize("task", [RESIZE, CLASSIFY])
def test_images_that_are_still_to_do_may_change(task):
    assert attempt(*task, at_step=2) == (False, 2)
    paint("photos/b/3.jpg", "red")
    os.remove("photos/b/4.jpg")
    paint("photos/b/5.jpg")
    assert attempt(*task) == (True, 2)
    results = Path("classes.csv").read_text().split()[1:] if task == CLASSIFY else Path("small").glob("*/*")
    assert sorted(str(result).removeprefix("small/")[:3] for result in results) == ["a/1", "a/2", "b/3", "b/5"]
