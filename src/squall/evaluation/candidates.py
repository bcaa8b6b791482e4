"""The user's own adversarial images."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from squall.core.errors import InputError
from squall.core.threats import Threat
from squall.core.validation import as_images
from squall.data import Chunk
from squall.runtime import files

# Other tools work in half precision or round as they save, so an image may lie this far outside the threat, as a share
# of the radius. It is projected back.
ALLOWANCE = 0.02


def as_candidates(given: Any) -> Tensor:
    """Checked images from a tensor, an array, or a .safetensors, .npy or .npz file that holds one."""
    try:
        return as_images(read_array(Path(given).expanduser()) if isinstance(given, str | Path) else given)
    except ValueError as error:
        raise InputError(f"the candidates cannot be used: {error}") from None


def read_array(path: Path) -> Tensor:
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    if path.suffix.lower() == ".safetensors":
        arrays: Any = files.read_tensors(path)
    elif path.suffix.lower() in (".npy", ".npz"):
        arrays = np.load(path)
        arrays = {"images": arrays} if isinstance(arrays, np.ndarray) else arrays
    else:
        raise InputError(f"{path} is not a .safetensors, .npy or .npz file; save the images with numpy.save")
    found = {name: array for name in arrays if (array := arrays[name]).ndim == 4}
    if len(found) != 1:
        raise InputError(f"{path} holds {len(found)} arrays of shape (N, C, H, W); it must hold one")
    return torch.as_tensor(found.popitem()[1])


def check_candidates(candidates: Tensor, chunk: Chunk, count: int, threat: Threat) -> None:
    """Refuse candidates that are not these images' within the threat."""
    if tuple(candidates.shape) != (shape := (count, *chunk.images.shape[1:])):
        raise InputError(
            f"the candidates have shape {tuple(candidates.shape)} and the audited images {shape}; give one for each "
            "image, in the same order and at the model's input size"
        )
    distances = threat.distance(
        candidates[chunk.start : chunk.start + len(chunk.images)].to(chunk.images) - chunk.images
    )
    if len(outside := (~(distances <= threat.eps * (1 + ALLOWANCE) + 1e-6)).nonzero()):
        raise InputError(
            f"candidate {chunk.start + int(outside[0])} is {float(distances[outside[0]]):.4g} from its image, outside "
            f"{threat}; check that they have the same order, size and radius as the audited images"
        )
