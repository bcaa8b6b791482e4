"""The denoise group: seven filters, in a file for each family."""

from math import inf

from squall.transforms.denoise.blur import gaussian_blur
from squall.transforms.denoise.discs import bilateral, mean, median
from squall.transforms.denoise.patches import nl_means
from squall.transforms.denoise.variation import chambolle
from squall.transforms.denoise.wavelets import wavelet
from squall.transforms.parameters import Coin, Integers, Length, Pixels, Uniform
from squall.transforms.transform import Transform

_GREY_LEVELS = Integers(5, 20, (3,), limits=(1, 128))
# The weight is a length too: a spot vanishes when its radius times its contrast is below twice the weight.
_TV_WEIGHT = Length(0.05, 0.25, least=(0.05, 0.1), limits=(1e-6, inf))

TRANSFORMS = [
    Transform("gaussian_blur", "denoise", gaussian_blur, {"sigma": Length(0.1, 3, (3,), tied=True, least=(0.1, 0.7))}),
    Transform("median", "denoise", median, {"radius": Pixels(2, 5, (3,), tied=True)}),
    Transform("mean", "denoise", mean, {"radius": Pixels(2, 3, (3,), tied=True)}),
    Transform(
        "bilateral", "denoise", bilateral, {"radius": Pixels(2, 20, (3,)), "s0": _GREY_LEVELS, "s1": _GREY_LEVELS}
    ),
    Transform("chambolle", "denoise", chambolle, {"weight": _TV_WEIGHT, "per_channel": Coin()}),
    Transform(
        "wavelet", "denoise", wavelet, {"ycbcr": Coin(), "hard": Coin(), "shifts": Integers(0, 1, limits=(0, inf))}
    ),
    Transform(
        "nl_means",
        "denoise",
        nl_means,
        {
            "strength": Uniform(0.6, 1.15, limits=(0, inf)),
            "per_channel": Coin(),
            "patch": Pixels(5, 7, least=(3, 3)),
            "distance": Pixels(6, 11, least=(2, 3)),
        },
    ),
]
