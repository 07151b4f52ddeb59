import re

import pytest
import torch

from freeride.tasks import networks
from tests.helpers import BACKENDS, run_alone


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
