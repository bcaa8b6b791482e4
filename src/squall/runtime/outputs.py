"""Finding the logits in what a model returns."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from squall.core.errors import InputError
from squall.runtime.seeding import preserved

KEYS = ("logits", "logit")
WRAP_IT = "wrap it in a module that returns the logits alone"
# A probability is kept this far from 0 and 1, where its logit is infinite. float32 tells no more apart near 1.
LEAST_PROBABILITY = 1e-7

_ends_in_sigmoid: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def as_logits(output: Any, module: nn.Module, images: Tensor) -> Tensor:
    """`(N, classes)`, from what `module` or a copy of it has returned for `images`.

    That is a tensor, or a tuple, dict or object that holds one. A single logit is that of class 1 against class 0.
    """
    count, logits = images.shape[0], chosen(output, module)
    if logits.ndim == 2 and logits.shape[0] == count and logits.shape[1] > 1:
        return logits
    if logits.is_floating_point() and logits.ndim <= 2 and logits.numel() == count:
        logit = logits.reshape(-1).logit(LEAST_PROBABILITY) if ends_in_sigmoid(module, images) else logits.reshape(-1)
        return torch.stack([-logit, logit], 1) / 2
    if logits.ndim == count == 1 and logits.is_floating_point():  # a bare `squeeze` takes a batch of one with it
        return logits[None]
    raise InputError(
        f"the model returns {logits.dtype} of shape {tuple(logits.shape)} for {count} images; it must return "
        f"({count}, classes), a logit for each class"
    )


def chosen(output: Any, module: nn.Module) -> Tensor:
    if isinstance(output, Tensor):
        return output
    for key in KEYS:
        if isinstance(found := output.get(key) if isinstance(output, Mapping) else getattr(output, key, None), Tensor):
            return found
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    floats = [part for part in parts if isinstance(part, Tensor) and part.is_floating_point()]
    tables = [part for part in floats if part.ndim == 2] or [part for part in floats if part.ndim == 1]
    if len({table.shape[1:] for table in tables}) > 1:  # features are what some linear layer takes
        inputs = {weight.shape[1] for weight in module.parameters() if weight.ndim == 2}
        tables = [table for table in tables if table.shape[1] not in inputs]
    if len({table.shape[1:] for table in tables}) != 1:
        raise InputError(f"the model returns a {type(output).__name__} in which no one part is the logits; {WRAP_IT}")
    return tables[0]


class LastSigmoid(TorchFunctionMode):
    found: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").startswith(("sigmoid", "special_expit")):
            self.found = out
        return out


@torch.compiler.assume_constant_result
def ends_in_sigmoid(module: nn.Module, images: Tensor) -> bool:
    """Whether the single output is a probability. Read as a logit, it would always answer class 1."""
    if module not in _ends_in_sigmoid:
        with preserved(), LastSigmoid() as last:
            output = chosen(module(images.detach().clone()), module)
        _ends_in_sigmoid[module] = last.found is not None and torch.equal(last.found.flatten(), output.flatten())
    return _ends_in_sigmoid[module]
