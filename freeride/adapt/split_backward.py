"""Puts off the weights' part of a backward pass, where that leaves every bit of every gradient as it would have been.

torch's own split serves schedules that already use it. It skips parameters' hooks, and sums a shared weight's
gradients in another order, so it cannot stand in for a whole backward.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

# These compute each input's gradient with kernels of its own, and hold nearly all of the weights' work.
PRODUCTS = {"MmBackward0": ("self", "mat2"), "AddmmBackward0": ("mat1", "mat2"), "ConvolutionBackward0": ("input",)}


@dataclass
class _Product:
    node: Any
    weights: list[torch.Tensor]
    gradients: tuple[torch.Tensor | None, ...] = field(default=(None,))

    def keep(self, gradients: tuple[torch.Tensor | None, ...]) -> None:
        self.gradients = gradients

    def finish(self) -> None:
        if (gradient := self.gradients[0]) is not None:
            with self.node.register_prehook(lambda _: self.gradients):  # hooks on its output have had their say
                torch.autograd.backward([GradientEdge(self.node, 0)], [gradient], inputs=self.weights)


class SplitBackward:
    """Call for_weights() once for each for_inputs(); it finishes the oldest."""

    def __init__(self) -> None:
        self._put_off: deque[list[_Product]] = deque()

    def for_inputs(
        self, outputs: Sequence[Any], gradients: Sequence[Any] | None, inputs: Sequence[Any]
    ) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(outputs, gradients or [None] * len(outputs), strict=False)
        roots = [(output, given) for output, given in pairs if torch.is_tensor(output) and output.requires_grad]
        tensors, given = [output for output, _ in roots], [gradient for _, gradient in roots]
        products, leaves = _divide(tensors, inputs)
        waiting = {id(weight) for earlier in self._put_off for product in earlier for weight in product.weights}
        if not products or not waiting.isdisjoint(map(id, leaves)):
            for earlier in self._put_off:  # a weight's gradients are summed in micro-batch order
                _finish(earlier)
        handles = [product.node.register_prehook(product.keep) for product in products]
        torch.autograd.backward(tensors, given, retain_graph=bool(products), inputs=leaves if products else None)
        for handle in handles:
            handle.remove()
        self._put_off.append(products)
        found = tuple(value.grad if torch.is_tensor(value) else None for value in inputs)
        for value in filter(torch.is_tensor, inputs):
            value.grad = None
        return found

    def for_weights(self) -> None:
        _finish(self._put_off.popleft())


def _finish(products: list[_Product]) -> None:
    while products:
        products.pop().finish()


def _divide(outputs: Sequence[torch.Tensor], inputs: Sequence[Any]) -> tuple[list[_Product], list[torch.Tensor]]:
    """The products whose weights can wait, and all the other leaves of the graph."""
    users = Counter(get_gradient_edge(output).node for output in outputs)
    children: dict[Any, list[Any]] = {}
    unseen = list(users)
    while unseen:
        node = unseen.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name():
            return [], []  # it may run a backward of its own, or overwrite a gradient that is kept
        children[node] = [child for child, _ in node.next_functions if child is not None]
        for child in children[node]:
            if child not in users:
                unseen.append(child)
            users[child] += 1
    input_ids = set(map(id, inputs))

    def private_weight(node: Any) -> torch.Tensor | None:
        while users[node] == 1 and len(children[node]) == 1 and node.name() not in PRODUCTS:
            node = children[node][0]
        leaf = getattr(node, "variable", None)
        return leaf if users[node] == 1 and id(leaf) not in input_ids else None

    products = []
    for node in children:
        if node.name() in PRODUCTS and not _is_recomputed(node):
            weights = [weight for weight in map(private_weight, children[node]) if weight is not None]
            if 0 < len(weights) < len(children[node]):
                products.append(_Product(node, weights))
    put_off = {id(weight) for product in products for weight in product.weights}
    return products, [
        node.variable for node in children if hasattr(node, "variable") and id(node.variable) not in put_off
    ]


def _is_recomputed(node: Any) -> bool:
    """Under activation checkpointing or offloading, a second visit would fetch the saved tensors again."""
    return any(getattr(node, f"_raw_saved_{name}").unpack_hook is not None for name in PRODUCTS[node.name()])
