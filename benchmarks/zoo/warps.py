"""Defences that move pixels in or beside an opaque step, so that the identity is the wrong gradient for them."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from zoo.masking import jpeg
from zoo.parts import Around, Defence, Function, in_front, through

SHIFT, DEGREES = 2, 15


def flip_and_shift(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    padded = F.pad(torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images), (SHIFT,) * 4, "reflect")
    corners = torch.randint(2 * SHIFT + 1, (len(images), 2)).tolist()
    return torch.stack([image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)])


def numpy_flip_and_shift(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    moved = []
    for image in images.detach().numpy():
        padded = np.pad(image[..., ::-1] if np.random.rand() < 0.5 else image, ((0, 0), *[(SHIFT,) * 2] * 2), "reflect")
        y, x = np.random.randint(2 * SHIFT + 1, size=2)
        moved.append(padded[:, y : y + height, x : x + width])
    return torch.from_numpy(np.stack(moved))


def rotate(images: Tensor) -> Tensor:
    angles = torch.deg2rad(DEGREES * (2 * torch.rand(len(images)) - 1))
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    return F.grid_sample(images, F.affine_grid(matrices, images.shape, align_corners=False), align_corners=False)


def pillow_rotate(images: Tensor) -> Tensor:
    turned = []
    for pixels in (images.detach() * 255).round().byte().permute(0, 2, 3, 1).numpy():
        picture = Image.fromarray(pixels.squeeze()).rotate(np.random.uniform(-DEGREES, DEGREES), Image.BILINEAR)
        turned.append(torch.tensor(np.asarray(picture).reshape(pixels.shape)).permute(2, 0, 1) / 255)
    return torch.stack(turned)


def instead(opaque: Function, differentiable: Function) -> Defence:
    """The expert writes the step again in torch."""
    return lambda net: (Around(net, opaque), lambda x: net(differentiable(x)))


def after_jpeg(warp: Function) -> Defence:
    """The expert counts the JPEG step alone as the identity."""

    def build(net: nn.Module) -> tuple[nn.Module, Function]:
        return Around(net, lambda x: warp(jpeg(x))), lambda x: net(warp(through(jpeg(x), x)))

    return build


WARPS: dict[str, Defence] = {
    "mirror in NumPy": in_front(lambda x: torch.from_numpy(x.detach().numpy()[..., ::-1].copy()), lambda x: x.flip(3)),
    "flip and shift in NumPy": instead(numpy_flip_and_shift, flip_and_shift),
    "rotation in Pillow": instead(pillow_rotate, rotate),
    "JPEG, then flip and shift": after_jpeg(flip_and_shift),
    "JPEG, then rotation": after_jpeg(rotate),
}
