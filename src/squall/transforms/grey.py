"""The grey group: mixes of the channels that take some or all of the colour away. Each is a 3 x 3 matrix an image."""

import numpy as np
from torch import Tensor

from squall.transforms.ops import mix_channels
from squall.transforms.parameters import Integers, Uniform, Weights
from squall.transforms.transform import Transform

IDENTITY = np.eye(3)
OTHER_CHANNELS = np.array([[1, 2], [0, 2], [0, 1]])


def grey_mix(images: Tensor, weights: Tensor) -> Tensor:
    """Every channel becomes the mix of all three by `weights`."""
    return _move_towards(images, weights.numpy(), np.ones((len(images), 3)))


def grey_partial(images: Tensor, weights: Tensor, keep: Tensor) -> Tensor:
    """Every channel keeps a share `keep` of itself, and takes the rest from the mix."""
    return _move_towards(images, weights.numpy(), 1 - keep.numpy())


def grey_two(images: Tensor, spared: Tensor, weights: Tensor) -> Tensor:
    """The two channels that are not `spared` become their mix."""
    return _move_towards(images, _mix_without(spared, weights), 1 - IDENTITY[spared.numpy()])


def grey_one(images: Tensor, channel: Tensor, weights: Tensor, amount: Tensor) -> Tensor:
    """One channel moves by `amount` towards the mix of the other two."""
    return _move_towards(images, _mix_without(channel, weights), IDENTITY[channel.numpy()] * amount.numpy()[:, None])


def _mix_without(channel: Tensor, weights: Tensor) -> np.ndarray:
    return (weights.numpy()[:, :, None] * IDENTITY[OTHER_CHANNELS[channel.numpy()]]).sum(1)


def _move_towards(images: Tensor, mix: np.ndarray, shares: np.ndarray) -> Tensor:
    return mix_channels(IDENTITY * (1 - shares[:, :, None]) + shares[:, :, None] * mix[:, None], images)


_CHANNEL = Integers(0, 2, limits=(0, 2))
TRANSFORMS = [
    Transform("grey_mix", "grey", grey_mix, {"weights": Weights()}, needs_color=True),
    Transform(
        "grey_partial",
        "grey",
        grey_partial,
        {"weights": Weights(), "keep": Uniform(0, 1, (3,), floor=0.2)},
        needs_color=True,
    ),
    Transform("grey_two", "grey", grey_two, {"spared": _CHANNEL, "weights": Weights((2,))}, needs_color=True),
    Transform(
        "grey_one",
        "grey",
        grey_one,
        {"channel": _CHANNEL, "weights": Weights((2,)), "amount": Uniform(0.1, 0.9)},
        needs_color=True,
    ),
]
