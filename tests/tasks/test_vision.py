import csv
import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from freeride import FreeRideError
from freeride.tasks.vision import networks
from tests.helpers import BACKENDS, run_alone

pytestmark = [pytest.mark.lane("untimed"), pytest.mark.usefixtures("one_torch_thread")]


@pytest.mark.parametrize(
    ("name", "published"), [("resnet18", 11_689_512), ("resnet50", 25_557_032), ("vgg19", 143_667_240)]
)
def test_networks_have_their_published_sizes(name, published):
    with torch.device("meta"):
        network = networks.build(name, 1000)
        assert network(torch.empty(2, 3, 224, 224)).shape == (2, 1000)
    assert sum(parameter.numel() for parameter in network.parameters()) == published


@pytest.mark.parametrize("backend", BACKENDS)
def test_training_on_synthetic_images_lowers_the_loss(backend, capsys):
    run_alone("image-train", *["--steps", "6", "--batch", "4", "--size", "32", "--out", "weights.pt"], backend=backend)
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_what_is_trained_on_a_folder_classifies_it(backend):
    for name, channel in (("red", 0), ("=blue", 2)):
        Path("photos", name).mkdir(parents=True)
        for number in range(4):
            colour = tuple(255 - 20 * number if index == channel else 20 * number for index in range(3))
            Image.new("RGB", (50 + number, 40), colour).save(f"photos/{name}/{number}.png")
    options = ["--model=resnet18", "--steps=70", "--batch=8", "--size=32"]
    run_alone("image-train", "--data", "photos", "--out", "weights.pt", *options, backend=backend)
    Path("photos/red/broken.jpg").touch()
    with pytest.raises(FreeRideError, match=r"broken\.jpg"):
        run_alone(
            "image-classify", "--data=photos", "--weights=weights.pt", "--out=classes.csv", "--batch=3", backend=backend
        )
    with open("classes.csv", newline="") as file:
        found = {row["file"]: row["class"] for row in csv.DictReader(file)}
    assert found == {f"{name}/{number}.png": name for name in ("red", "'=blue") for number in range(4)}


def test_a_bare_state_dict_can_be_fine_tuned_for_other_classes():
    start = networks.build("resnet18", 7)
    torch.save(start.state_dict(), "bare.pt")
    options = ["--weights=bare.pt", "--steps=1", "--batch=2", "--size=32", "--learning-rate=1e-9", "--out=tuned.pt"]
    with pytest.raises(FreeRideError, match="name its network with --model"):
        run_alone("image-train", *options)
    run_alone("image-train", "--model=resnet18", *options)
    stored = torch.load("tuned.pt")
    assert (stored["format_version"], len(stored["state_dict"]["fc.bias"])) == (1, 1000)
    torch.testing.assert_close(stored["state_dict"]["conv1.weight"], start.conv1.weight.detach())


def test_synthetic_classification_needs_no_files(capsys):
    run_alone("image-classify", "--model=resnet18", "--steps=2", "--batch=3", "--size=32")
    assert "classified 6 synthetic images" in capsys.readouterr().out
