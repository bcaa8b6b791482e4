"""Loading a file of weights into a network: safetensors, or a state dict as any trainer saves it. No code is run."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from squall.core.errors import InputError
from squall.nets.heads import last_layer, resize_layer
from squall.runtime import files

# What DataParallel and torch.compile put into every key.
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# Counters that old checkpoints lack, and that no answer depends on.
OPTIONAL = "num_batches_tracked"


class Ignored:
    """Stands in for each class or function that a checkpoint names, as for its hyperparameters. It does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_weights(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file, under the keys that lead to it, joined by dots."""
    if not path.is_file():
        raise InputError(f"{path} does not exist; give a .safetensors file or a checkpoint of torch.save")
    if path.suffix.lower() == ".safetensors":
        return files.read_tensors(path)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(Ignored, name) for name in names]):
            content = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged pickle fails in any way
        cure = "save the model's state_dict() alone, with torch.save or as safetensors"
        raise InputError(
            f"{path} cannot be read without running code, or is damaged ({type(error).__name__}); {cure}"
        ) from None
    if not (tensors := dict(flattened(content))):
        raise InputError(f"{path} holds no state dict, as when a whole model is pickled; save model.state_dict()")
    return tensors


def flattened(content: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        yield from [(f"{prefix}{key}", value)] if isinstance(value, Tensor) else flattened(value, f"{prefix}{key}.")


def load_weights(net: nn.Module, source: str | Path) -> bool:
    """Load `FILE`, or the part of it that `FILE:KEY` names. Returns whether that changed the number of classes."""
    file, _, part = str(source).rpartition(":")
    if Path(source).expanduser().exists() or not Path(file).expanduser().is_file():
        file, part = str(source), ""
    path = Path(file).expanduser()
    stored = {WRAPPERS.sub("", key): tensor for key, tensor in read_weights(path).items()}
    keys = {WRAPPERS.sub("", key): key for key in net.state_dict()}
    prefix = find_prefix(stored, list(keys), WRAPPERS.sub("", f"{part}.") if part else None, path)
    found = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
    weights = {keys.get(key, key): tensor for key, tensor in found.items()}
    resized = fit_heads(net, weights)
    load_exactly(
        net, weights, path, "give the network that was trained, as torchvision:NAME, timm:NAME or file.py:function"
    )
    return resized


def find_prefix(stored: Mapping[str, Tensor], wanted: list[str], within: str | None, path: Path) -> str:
    """The start under which most of the `wanted` keys lie, such as `state_dict.model.`."""
    ends = set(wanted)
    counts: dict[str, int] = {}
    for key in (key for key in stored if key.startswith(within or "")):
        for cut in [0, *(dot.end() for dot in re.finditer(r"\.", key))]:
            if key[cut:] in ends:
                counts[key[:cut]] = counts.get(key[:cut], 0) + 1
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if len(best) < 2 or within in best:
        return within if within in best else next(iter(best), within or "")
    if max(counts.values()) >= sum(not key.endswith(OPTIONAL) for key in wanted):
        choices = " or ".join(f"{path.name}:{prefix.removesuffix('.')}" for prefix in best)
        raise InputError(f"{path} holds {len(best)} sets of weights that fit; choose one, as {choices}")
    return best[0]


def fit_heads(net: nn.Module, weights: Mapping[str, Tensor]) -> bool:
    """Give the last layer, and any other head of its size, the number of outputs that `weights` have."""
    last, resized = last_layer(net), False
    outputs = len(last.weight) if last is not None and not nn.parameter.is_lazy(last.weight) else None
    for name, layer in net.named_modules() if outputs else ():
        stored = weights.get(f"{name}.weight".lstrip("."))
        if not isinstance(layer, nn.Linear | nn.Conv2d) or stored is None:
            continue
        if len(layer.weight) == outputs != len(stored) and stored.shape[1:] == layer.weight.shape[1:]:
            resize_layer(layer, len(stored))
            resized = True
    return resized


def load_exactly(net: nn.Module, weights: Mapping[str, Tensor], path: Path, cure: str) -> None:
    """A mismatch is one line, with a count and an example of each kind."""
    own = net.state_dict()
    sized = {
        key: tensor for key, tensor in own.items() if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    }
    faults = {
        "missing": [key for key in own if key not in weights and not key.endswith(OPTIONAL)],
        "left over": [key for key in weights if key not in own],
        "of another shape": [
            f"{key}, {tuple(weights[key].shape)} for {tuple(tensor.shape)}"
            for key, tensor in sized.items()
            if key in weights and weights[key].shape != tensor.shape
        ],
    }
    if found := [f"{kind} ({len(keys)}, such as {keys[0]:.70})" for kind, keys in faults.items() if keys]:
        raise InputError(f"{path} is for another network, with tensors {', '.join(found)}; {cure}")
    net.load_state_dict(weights, strict=False)
