"""ResNet (He et al., 2015) and VGG (Simonyan and Zisserman, 2014) in plain torch.

Parameters carry the names that torchvision gives them, so weights can move either way.
"""

from collections import OrderedDict

import torch
from torch import nn


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class _Residual(nn.Module):
    def __init__(self, inputs: int, shapes: list[tuple[int, int, int]]) -> None:
        """`shapes` has the channels, kernel size and stride of each convolution."""
        super().__init__()
        self._depth = len(shapes)
        channels = inputs
        for number, (outputs, size, stride) in enumerate(shapes, 1):
            self.add_module(f"conv{number}", _convolution(channels, outputs, size, stride))
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            channels = outputs
        stride = max(stride for _, _, stride in shapes)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or channels != inputs:
            self.downsample = nn.Sequential(_convolution(inputs, channels, 1, stride), nn.BatchNorm2d(channels))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        path = images
        for number in range(1, self._depth + 1):
            path = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(path))
            if number == self._depth:
                path += self.downsample(images)
            path = path.relu_()
        return path


def _resnet(depths: tuple[int, ...], classes: int, *, bottleneck: bool) -> nn.Module:
    parts: dict[str, nn.Module] = {
        "conv1": _convolution(3, 64, 7, 2),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(inplace=True),
        "maxpool": nn.MaxPool2d(3, 2, padding=1),
    }
    channels = 64
    for level, depth in enumerate(depths):
        width = 64 * 2**level
        blocks = []
        for index in range(depth):
            stride = 2 if level > 0 and index == 0 else 1
            shapes = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                shapes = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            blocks.append(_Residual(channels, shapes))
            channels = shapes[-1][0]
        parts[f"layer{level + 1}"] = nn.Sequential(*blocks)
    parts |= {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(channels, classes)}
    return nn.Sequential(OrderedDict(parts))


def _vgg19(classes: int) -> nn.Module:
    features: list[nn.Module] = []
    channels = 3
    for width, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
        for _ in range(depth):
            features += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
            channels = width
        features.append(nn.MaxPool2d(2))
    classifier = nn.Sequential(
        *(nn.Linear(channels * 7 * 7, 4096), nn.ReLU(inplace=True), nn.Dropout()),
        *(nn.Linear(4096, 4096), nn.ReLU(inplace=True), nn.Dropout()),
        nn.Linear(4096, classes),
    )
    parts = {"features": nn.Sequential(*features), "avgpool": nn.AdaptiveAvgPool2d(7), "flatten": nn.Flatten()}
    return nn.Sequential(OrderedDict(parts, classifier=classifier))


def build(name: str, classes: int) -> nn.Module:
    if name == "vgg19":
        network = _vgg19(classes)
    elif name == "resnet50":
        network = _resnet((3, 4, 6, 3), classes, bottleneck=True)
    else:
        network = _resnet((2, 2, 2, 2), classes, bottleneck=False)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    if name == "vgg19":  # a fifth faster on tensor cores; activations follow the weights' layout
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network
