"""For a model that detaches its input, switches autograd off, or differentiates inside its forward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from squall.attacks.repairs.base import Repair, has_gradient, name_of, tensors_in, under, with_tensors


class Reattached(TorchFunctionMode):
    """Whatever is computed from a tensor with a gradient keeps it, until it leaves for NumPy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if not any(map(has_gradient, tensors_in((*args, *kwargs.values())))):
            return func(*args, **kwargs)
        if name == "register_hook":  # a hook may rewrite the gradient
            return None
        if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        if func == Tensor.data.__set__ and args[0] is args[1]:  # type: ignore[attr-defined]
            return None
        if name in ("numpy", "array"):
            return func(args[0].detach(), *args[1:], **kwargs)
        if name == "requires_grad" and func.__name__ != "__get__":  # the model wants its own gradient at this tensor
            args[0].retain_grad()
            return args[0] if func is Tensor.requires_grad_ else None
        if func is torch.autograd.grad:
            kwargs |= {"create_graph": True, "retain_graph": True}
        elif name == "backward":
            kwargs |= {"retain_graph": True}
        if torch.is_grad_enabled():
            return func(*args, **kwargs)
        with torch.inference_mode(False):
            return func(*with_tensors(savable, args), **kwargs)


def savable(tensor: Tensor) -> Tensor:
    """Autograd cannot keep a tensor that was made in inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor


REATTACH = Repair("reattach", "kept the gradient that it detaches or switches off", under(Reattached))
