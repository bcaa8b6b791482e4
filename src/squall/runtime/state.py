"""Handing the user's model back as it came: weights, buffers, gradients, modes, optimisers and generators."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from squall.core.errors import InputError
from squall.runtime.seeding import Generator, adopting


class Snapshot:
    """A copy of the model's parameters and buffers, and of the state of any optimiser that it keeps."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors = [
            (module, name, tensor, tensor.detach().clone(), tensor.requires_grad)
            for module in model.modules()
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        ]
        optimizers = [value for value in attributes(model) if isinstance(value, torch.optim.Optimizer)]
        self.optimizers = [(optimizer, copy.deepcopy(optimizer.state_dict())) for optimizer in optimizers]

    def changed(self) -> list[Tensor]:
        """The parameters and buffers whose values are no longer those of the copy."""
        return [tensor for module, name, tensor, saved, _ in self.tensors if differ(getattr(module, name), saved)]

    def restore(self) -> None:
        for module, name, tensor, saved, requires_grad in self.tensors:
            if getattr(module, name) is not tensor:
                setattr(module, name, tensor)
            if tensor.shape != saved.shape:
                tensor.data = saved.clone()
            elif differ(tensor, saved):
                tensor.data.copy_(saved)
            if tensor.requires_grad and not requires_grad:
                tensor.detach_()
            elif requires_grad and not tensor.requires_grad:
                tensor.requires_grad_()
            if tensor.is_leaf and tensor.requires_grad:
                tensor.grad = None
        for optimizer, state in self.optimizers:
            optimizer.load_state_dict(copy.deepcopy(state))


def differ(first: Tensor | None, second: Tensor) -> bool:
    if first is None or first.shape != second.shape:
        return True
    return not torch.equal(first, second) and not bool(((first == second) | (first.isnan() & second.isnan())).all())


@contextmanager
def restoring(model: nn.Module) -> Iterator[Snapshot]:
    """Switch autograd on for the block, and afterwards undo whatever calling `model` has done to it.

    Norm layers use their stored statistics. Other layers keep their mode, so noise that is on stays on.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be an nn.Module, not {type(model).__name__}; wrap it in one")
    modes = {module: module.training for module in model.modules()}
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    with torch.inference_mode(False), adopting(own_generators(model)):
        snapshot = Snapshot(model)
        try:
            for parameter in gradients:
                parameter.grad = None
            for module in modes:
                module.training &= not isinstance(module, _NormBase)
            yield snapshot
        finally:
            snapshot.restore()
            for module, mode in modes.items():
                module.training = mode
            for parameter, gradient in gradients.items():
                parameter.grad = gradient


def attributes(model: nn.Module) -> list[Any]:
    """What the model's modules keep as plain attributes, each once."""
    return list({id(value): value for module in model.modules() for value in vars(module).values()}.values())


def own_generators(model: nn.Module) -> list[Generator]:
    return [v for v in attributes(model) if isinstance(v, Generator) and not isinstance(v, random.SystemRandom)]
