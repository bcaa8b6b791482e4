"""What the transforms draw, and how users change it."""

import numpy as np
import pytest
import torch
from scipy import stats
from transforms.oracle import photos

from squall import InputError, transforms
from squall.transforms import Coin, Integers, Transform, Uniform, broadcast

N = 4000
WHOLE = {
    "color_precision.levels": (8, 200, (3,)),
    "jpeg.quality": (55, 95, ()),
    "swirl.center": (1, 256, (2,)),
    "swirl.radius": (10, 200, ()),
    "noise.kind": (0, 5, ()),
    "noise.per_channel": (0, 1, ()),
    "zoom.crop": (10, 50, (4,)),
    "equalize.bins": (40, 256, ()),
    "clahe.per_channel": (0, 1, ()),
    "clahe.kernel": (22, 37, (3, 2)),
    "stretch.per_channel": (0, 1, ()),
    "grey_two.spared": (0, 2, ()),
    "grey_one.channel": (0, 2, ()),
    "median.radius": (2, 5, (3,)),
    "mean.radius": (2, 3, (3,)),
    "bilateral.radius": (2, 20, (3,)),
    "bilateral.s0": (5, 20, (3,)),
    "bilateral.s1": (5, 20, (3,)),
    "chambolle.per_channel": (0, 1, ()),
    "wavelet.ycbcr": (0, 1, ()),
    "wavelet.hard": (0, 1, ()),
    "wavelet.shifts": (0, 1, ()),
    "nl_means.per_channel": (0, 1, ()),
    "nl_means.patch": (5, 7, ()),
    "nl_means.distance": (6, 11, ()),
}
REAL = {
    "swirl.strength": (0.01, 2, ()),
    "fft.keep": (0, 0.95, (3,)),
    "hsv.shift": ([-0.05, -0.25, -0.25], [0.05, 0.25, 0.25], (3,)),
    "xyz.shift": (-0.05, 0.05, (3,)),
    "lab.shift": ([-5, -2, -2], [5, 2, 2], (3,)),
    "yuv.shift": ([-0.05, -0.02, -0.02], [0.05, 0.02, 0.02], (3,)),
    "clahe.limit": (0.01, 0.04, (3,)),
    "stretch.low": (0.01, 0.04, (3,)),
    "stretch.high": (0.96, 0.99, (3,)),
    "grey_one.amount": (0.1, 0.9, ()),
    "gaussian_blur.sigma": (0.1, 3, (3,)),
    "chambolle.weight": (0.05, 0.25, ()),
    "nl_means.strength": (0.6, 1.15, ()),
}


def drawn(path, size=(224, 224)):
    name, key = path.split(".")
    return transforms.get(name).parameters[key].draw(N, size).double().numpy()


def test_there_are_25_transforms_in_ten_groups():
    assert len(transforms.names()) == 25
    sizes = {group: len(members) for group, members in transforms.groups().items()}
    assert sizes == dict.fromkeys(["precision", "jpeg", "swirl", "noise", "fft"], 1) | {
        "zoom": 2,
        "color": 4,
        "contrast": 3,
        "grey": 4,
        "denoise": 7,
    }


@pytest.mark.parametrize("path", WHOLE)
def test_whole_parameters_are_uniform_with_both_ends(path):
    (low, high, shape), values = WHOLE[path], drawn(path)
    assert (values.shape, values.min(), values.max()) == ((N, *shape), low, high)
    for column in values.reshape(N, -1).T:
        assert stats.chisquare(np.bincount((column - low).astype(int))).pvalue > 1e-4


@pytest.mark.parametrize("path", REAL)
def test_real_parameters_are_uniform(path):
    (low, high, shape), values = REAL[path], drawn(path)
    assert values.shape == (N, *shape)
    for column in ((values - low) / np.subtract(high, low)).reshape(N, -1).T:
        assert stats.kstest(column, "uniform").pvalue > 1e-4


def test_fft_gain_is_uniform_for_every_frequency():
    gain = transforms.get("fft").draw(2, (60, 70))["gain"]
    assert gain.shape == (2, 60, 70)
    assert stats.kstest(gain.flatten(), stats.uniform(0.98, 0.04).cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("path", "share"),
    [
        ("color_precision.levels", 1 / 2),
        ("gaussian_blur.sigma", 1 / 2),
        ("median.radius", 17 / 32),
        ("mean.radius", 5 / 8),
        ("fft.keep", 0),
    ],
)
def test_channels_are_tied_on_a_coin(path, share):
    assert (np.ptp(drawn(path), axis=1) == 0).mean() == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(("name", "count"), [("grey_mix", 3), ("grey_partial", 3), ("grey_two", 2), ("grey_one", 2)])
def test_grey_weights_are_normalised_uniform_numbers(name, count):
    weights, plain = drawn(f"{name}.weights"), np.random.default_rng(0).random((N, count))
    assert np.allclose(weights.sum(1), 1)
    assert stats.ks_2samp(weights[:, 0], plain[:, 0] / plain.sum(1)).pvalue > 1e-4


def test_partial_grey_keeps_at_least_a_fifth():
    assert np.quantile(drawn("grey_partial.keep"), [0, 0.18, 0.5, 1]) == pytest.approx([0.2, 0.2, 0.5, 1], abs=0.02)


def test_seams_run_along_one_axis_on_a_coin():
    counts = torch.stack(list(transforms.get("seam_carve").draw(N, (224, 224)).values()), 1)
    assert counts.unique().tolist() == [0, *range(10, 51)]
    cases = ((counts > 0) * torch.tensor([1, 2])).sum(1).bincount() / N
    assert cases.tolist() == pytest.approx([0, 10 / 41, 10.5 / 41, 1 / 2], abs=0.03)


def test_lengths_follow_their_own_axis():
    crop = drawn("zoom.crop", (448, 112))
    assert (crop.min(0).tolist(), crop.max(0).tolist()) == ([20, 20, 5, 5], [100, 100, 25, 25])


@pytest.mark.parametrize("name", transforms.names())
def test_small_images_change_but_stay_recognisable(name):
    images, transform = photos(32, 32, 0.02).repeat(8, 1, 1, 1), transforms.get(name)
    results = transform.apply(images, transform.draw(len(images), (32, 32)))
    assert (results - images).abs().mean() > 0.2 / 255
    likeness = [
        torch.stack(pair).flatten(1).corrcoef()[0, 1] for pair in zip(images.mean(1), results.mean(1), strict=True)
    ]
    assert np.median(likeness) > (0.3 if transform.group == "zoom" else 0.75)


@pytest.mark.parametrize("name", transforms.names())
def test_features_fill_the_unit_interval(name):
    transform = transforms.get(name)
    features = transform.features(transform.draw(200, (200, 200)), 200, (200, 200))
    assert len(features) == 200
    assert 0 <= features.min() < 0.2 and 0.7 < features.max() <= 1


def test_ranges_can_be_changed_on_a_copy():
    swirl = transforms.get("swirl")
    params = swirl.with_ranges(strength=(3, 4), radius=Integers(7, 7)).draw(50, (32, 32))
    assert params["strength"].min() >= 3 and (params["radius"] == 7).all()
    assert swirl.draw(50, (32, 32))["strength"].max() <= 2


def test_a_users_transform_is_drawn_applied_and_clipped():
    def brighten(images, amount):
        return images + broadcast(amount, images)

    mine = Transform("brighten", "light", brighten, {"amount": Uniform(0.2, 0.4)})
    images, params = photos(8, 8), mine.draw(3, (8, 8))
    assert torch.equal(mine.apply(images, params), (images + params["amount"].view(3, 1, 1, 1)).clamp(max=1))


MEDIAN, IMAGES = transforms.get("median"), torch.zeros(2, 3, 8, 8)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: transforms.get("blur"), "name='blur' is not a transform; choose from .*gaussian_blur"),
        (lambda: MEDIAN.draw(2, IMAGES.shape), r"size=.* pass images.shape\[-2:\]"),
        (lambda: MEDIAN.draw(-1, (8, 8)), "n=-1"),
        (lambda: MEDIAN.apply(IMAGES, {}), "params lacks 'radius'"),
        (lambda: MEDIAN.apply(IMAGES, {"size": 3}), "no parameter 'size'; choose from radius"),
        (lambda: MEDIAN.apply(IMAGES, MEDIAN.draw(5, (8, 8))), r"shape \(5, 3\), not \(2, 3\)"),
        (lambda: MEDIAN.apply(IMAGES, {"radius": -torch.ones(2, 3)}), "holds -1; 'median' needs 0 to"),
        (lambda: transforms.get("xyz").apply(IMAGES, {"shift": torch.full((2, 3), torch.nan)}), "holds nan"),
        (lambda: MEDIAN.with_ranges(radius=(5, 2)), r"radius=\(5, 2\) in 'median'.*rising order"),
        (lambda: MEDIAN.with_ranges(radius=3), r"radius=3 .* give \(low, high\)"),
        (lambda: MEDIAN.with_ranges(radius=Coin()), r"radius=Coin.* shape \(3,\)"),
        (lambda: transforms.get("jpeg").with_ranges(quality=(50, 120)), r"within \(1, 100\)"),
        (lambda: Uniform((0, 0), 1, (3,)), r"do not fit a parameter of shape \(3,\)"),
        (lambda: Transform("mine", "own", torch.add, {"other": (0, 1)}), "not a distribution; use e.g. Uniform"),
        (lambda: Transform("mine", "own", lambda images: images[:, :1]).apply(IMAGES, {}), "must keep the shape"),
    ],
)
def test_mistakes_name_their_cure(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
