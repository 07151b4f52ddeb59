"""The weights file that `image-train` writes and `image-classify` reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from freeride import FreeRideError
from freeride.tasks.files.output import atomic_path
from freeride.tasks.vision import networks

FORMAT_VERSION = 1


@dataclass
class Classifier:
    model: str
    classes: list[str]
    size: int
    network: torch.nn.Module

    def save(self, path: Path) -> None:
        described = {"format_version": FORMAT_VERSION, "model": self.model, "classes": self.classes, "size": self.size}
        with atomic_path(path) as draft:
            torch.save(described | {"state_dict": self.network.cpu().state_dict()}, draft)

    @classmethod
    def load(cls, path: Path, model: str) -> "Classifier":
        """Also takes a bare state dict of `model` with torchvision's names, whose classes are then numbered."""
        try:
            stored: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
            version = stored.get("format_version", FORMAT_VERSION)
        except Exception as error:
            raise FreeRideError(f"{path} is not a weights file that torch can load safely") from error
        if version != FORMAT_VERSION:
            raise FreeRideError(f"{path} has format {version}, from a newer FreeRide: upgrade to read it")
        state, model = stored.get("state_dict", stored), stored.get("model", model)
        try:
            outputs = len(state["classifier.6.bias" if model == "vgg19" else "fc.bias"])
            network = networks.build(model, outputs)
            network.load_state_dict(state)
        except (KeyError, RuntimeError) as error:
            raise FreeRideError(f"{path} does not hold weights of {model}: name its network with --model") from error
        return cls(model, stored.get("classes") or list(map(str, range(outputs))), stored.get("size", 224), network)

    def with_classes(self, classes: list[str]) -> "Classifier":
        """Keeps all but the last layer, unless the classes are the same."""
        if classes == self.classes:
            return self
        network = networks.build(self.model, len(classes))
        last_layer = list(network.state_dict())[-2:]
        kept = {name: tensor for name, tensor in self.network.state_dict().items() if name not in last_layer}
        network.load_state_dict(kept, strict=False)
        return Classifier(self.model, classes, self.size, network)
