"""Opening a model from the words that name it on the command line."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from squall.core.errors import InputError
from squall.data.resize import Resize
from squall.models.attributes import as_classifier, attach
from squall.models.checkpoints import load, read_architecture
from squall.models.code import from_code
from squall.models.exported import from_exported
from squall.models.weights import load_weights
from squall.nets import registry
from squall.nets.normalize import Normalize
from squall.nets.pretrained import Classifier, hf_classifier
from squall.nets.registry import LIBRARIES
from squall.runtime.calling import in_front


def open_model(
    spec: str,
    *,
    weights: str | Path | None = None,
    net: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    device: torch.device | str | None = None,
) -> Classifier:
    """The classifier that `spec` names.

    Args:
        spec: `file.py:function`, `package.module:function`, `torchvision:NAME`, `timm:NAME`, `hf:NAME`, a `.pt2` file,
            or a training run's folder. The function takes no arguments and returns an `nn.Module`, which stays in its
            mode, or a `Classifier`.
        weights: A file of weights to load into it, which also sets its number of classes.
        net: For a run that trained a network of your own, that network, named as in `spec`.
        mean: With `std`, the normalisation to put in front of a model that expects normalised images. For a library's
            network with `weights`, it replaces the library's.
        size: The input size, as one side or as height and width.
    """
    spec, path = str(spec), Path(spec).expanduser()
    if (mean is None) != (std is None):
        raise InputError("mean and std go together; give both or neither")
    normalize = None if mean is None or std is None else Normalize(mean, std)
    from_library, is_run = spec.startswith((*LIBRARIES, "hf:")), bool(spec) and path.is_dir()
    if normalize is not None and (is_run or (from_library and weights is None)):
        raise InputError(f"{spec} normalises its own input; leave out mean and std")
    if net is not None and not is_run:
        raise InputError(f"net={net} is for a training run's folder, which {spec} is not; leave it out")

    if from_library:
        classifier = _from_library(spec, weights, normalize)
    else:
        classifier = _from_run(path, net) if is_run else _from_file(spec, path, device)
        if weights is not None and load_weights(classifier.module, weights):
            classifier = replace(classifier, classes=None)
        classifier = classifier if normalize is None else _normalized(classifier, normalize)
    if size is not None:
        classifier = _resized(classifier, size)
        if from_library:
            _check_size(classifier, spec)
    if from_library or normalize or size:  # so that the module alone reads a path as the command line would
        attach(classifier.module, classifier.classes, classifier.resize, None)
    return classifier if device is None else replace(classifier, module=classifier.module.to(device))


def _from_library(spec: str, weights: str | Path | None, normalize: Normalize | None) -> Classifier:
    own = weights is not None
    is_hf = spec.startswith("hf:")
    classifier = hf_classifier(spec[3:], any_head=own) if is_hf else registry.from_library(spec, not own, any_head=own)
    layers: Any = classifier.module
    if normalize is not None:
        layers[0] = normalize.eval()
    if weights is not None and load_weights(layers[1].net if is_hf else layers[1], weights):
        return replace(classifier, classes=None)
    return classifier


def _from_file(spec: str, path: Path, device: torch.device | str | None) -> Classifier:
    return from_exported(path, device or "cpu") if path.suffix.lower() == ".pt2" else from_code(spec)


def _normalized(classifier: Classifier, normalize: Normalize) -> Classifier:
    if any(isinstance(layer, Normalize) for layer in classifier.module.modules()):
        raise InputError("the model already has a Normalize layer; leave out mean and std")
    return replace(classifier, module=in_front(normalize, classifier.module))


def _resized(classifier: Classifier, size: int | Sequence[int]) -> Classifier:
    sides = tuple(size) if isinstance(size, Sequence) else (size,)
    if len(sides) not in (1, 2):
        raise InputError(f"size={size!r} must be one side, or a height and a width")
    shape = (sides[0], sides[-1])
    return replace(classifier, resize=replace(classifier.resize, size=shape) if classifier.resize else Resize(shape))


def _check_size(classifier: Classifier, spec: str) -> None:
    if resize := classifier.resize:
        try:
            with torch.no_grad():
                classifier.module(torch.zeros(1, resize.channels or 3, *resize.size))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise InputError(f"{spec} does not take size {resize.size} ({error}); leave out the size") from None


def _from_run(folder: Path, net: str | None) -> Classifier:
    if (folder / "preprocessor_config.json").exists():
        raise InputError(f"{folder} holds a transformers model; give it as hf:{folder}")
    if (own := read_architecture(folder).net) is not None and net not in (None, own):
        raise InputError(f"{folder} builds its own network, {own}; leave out --net")
    return as_classifier(load(folder, None if own or net is None else _untrained(net)))


def _untrained(spec: str) -> nn.Module:
    """The network that `spec` names, without downloading weights that are about to be replaced."""
    return (registry.from_library(spec, False, True) if spec.startswith(LIBRARIES) else open_model(spec)).module
