"""Opening a model from the words that name it on the command line."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from squall.core.errors import InputError
from squall.data.resize import Resize
from squall.models.attributes import as_classifier
from squall.models.checkpoints import load
from squall.models.code import from_code
from squall.nets.normalize import Normalize
from squall.nets.pretrained import Classifier, hf_classifier, timm_classifier
from squall.runtime.calling import in_front


def open_model(
    spec: str,
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
) -> Classifier:
    """The classifier that `spec` names.

    Args:
        spec: `file.py:function`, `package.module:function`, `timm:NAME`, `hf:NAME`, or a training run's folder. The
            function takes no arguments and returns an `nn.Module`, which stays in its mode, or a `Classifier`.
        mean: With `std`, the normalisation to put in front of a function's model that expects normalised images.
        size: The input size, as one side or as height and width.
    """
    spec = str(spec)
    if (mean is None) != (std is None):
        raise InputError("mean and std go together; give both or neither")
    normalize = None if mean is None or std is None else Normalize(mean, std)
    library, _, name = spec.partition(":")
    from_library = library in ("timm", "hf") and bool(name)
    is_run = bool(spec) and Path(spec).expanduser().is_dir()
    if normalize is not None and (from_library or is_run):
        raise InputError(f"{spec} normalises its own input; leave out mean and std")

    if from_library:
        classifier = timm_classifier(name) if library == "timm" else hf_classifier(name)
    else:
        classifier = _from_run(Path(spec).expanduser()) if is_run else from_code(spec)
    if normalize is not None:
        classifier = _normalized(classifier, normalize)
    if size is not None:
        classifier = _resized(classifier, size)
        if from_library:
            _check_size(classifier, spec)
    return classifier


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


def _from_run(folder: Path) -> Classifier:
    if (folder / "preprocessor_config.json").exists():
        raise InputError(f"{folder} holds a transformers model; give it as hf:{folder}")
    return as_classifier(load(folder))
