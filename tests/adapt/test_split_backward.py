import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from freeride.adapt.split_backward import SplitBackward
from tests.helpers import BACKENDS

WIDTH, MICRO_BATCHES = 16, 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
        self.convolution, self.norm = nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6)


class OverwritesItsGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, state: state.clone())
    backward = staticmethod(lambda _, gradient: gradient.mul_(2))


def with_hooks(model, state, index):
    if index == 0:
        model.second.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    state = model.second(state.flatten(0, 1))
    state.register_hook(lambda gradient: gradient / 3)
    return state.unflatten(0, (3, 6))


def in_bfloat16(model, state, _):
    with torch.autocast(state.device.type, torch.bfloat16):
        return model.second(model.first(state)).float()


# Each with whether some weight has no gradient yet after the last B.
MODELS = {
    "transformer": (lambda model, state, _: model.block(state), True),
    "convolution": (lambda model, state, _: model.norm(model.convolution(state)), True),
    "hooks": (with_hooks, True),
    "autocast": (in_bfloat16, True),
    "shared": (lambda model, state, _: model.first(model.first(model.first(state).tanh())), False),
    "shared at times": (
        lambda model, state, index: model.second(model.first(model.first(state) if index % 2 else state)),
        False,
    ),
    "input unused": (lambda model, state, _: model.first(state.detach()), False),
    "reentrant": (lambda model, state, _: checkpoint(model.first, model.second(state), use_reentrant=True), False),
    "recomputed": (
        lambda model, state, _: checkpoint(lambda x: model.norm(model.first(x)), state, use_reentrant=False),
        False,
    ),
    "overwritten": (lambda model, state, _: OverwritesItsGradient.apply(state) + model.second(state), False),
}


@pytest.mark.parametrize("device", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_every_gradient_and_buffer_equals_that_of_a_whole_backward(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    run, is_put_off = MODELS[name]
    whole = Model().to(device)
    divided, split = copy.deepcopy(whole), SplitBackward()
    for index in range(MICRO_BATCHES):
        state, gradient = torch.randn(2, 3, 6, WIDTH, device=device)
        inputs = [state.clone().requires_grad_() for _ in range(2)]
        torch.manual_seed(index)
        run(whole, inputs[0], index).backward(gradient.clone())
        torch.manual_seed(index)
        (found,) = split.for_inputs([run(divided, inputs[1], index)], [gradient.clone()], inputs[1:])
        torch.testing.assert_close(found, inputs[0].grad, rtol=0, atol=0)

    def gradients(model):
        return [parameter.grad for parameter in model.parameters()]

    unfinished = [
        ours is None and theirs is not None for ours, theirs in zip(gradients(divided), gradients(whole), strict=True)
    ]
    assert any(unfinished) == is_put_off
    for _ in range(MICRO_BATCHES):
        split.for_weights()
    torch.testing.assert_close(gradients(divided), gradients(whole), rtol=0, atol=0)
    torch.testing.assert_close(divided.state_dict(), whole.state_dict(), rtol=0, atol=0)
