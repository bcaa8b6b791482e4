"""The transforms against scikit-image, through the kernels and through the tensor forms."""

import numpy as np
import pytest
import skimage.util
import torch
from scipy import stats
from transforms.oracle import expected, photos

from squall import transforms

DETERMINISTIC = [name for name in transforms.names() if name != "noise"]
WITH_KERNELS = [
    "jpeg",
    "swirl",
    "zoom",
    "lab",
    "seam_carve",
    "clahe",
    "stretch",
    "median",
    "mean",
    "bilateral",
    "chambolle",
    "wavelet",
    "nl_means",
]
# Grey levels of mean error. These few round, break ties or stop a step apart; the others agree almost exactly.
TOLERANCE = {
    "jpeg": 0.7,
    "seam_carve": 1,
    "equalize": 0.3,
    "clahe": 0.3,
    "wavelet": 0.3,
    "chambolle": 0.3,
    "nl_means": 0.1,
}
NOISES = ["gaussian", "poisson", "salt", "pepper", "s&p", "speckle"]


def draw_both_sides_of_each_coin(name, size):
    params = transforms.get(name).draw(3, size)
    for turn, key in enumerate(key for key in params if params[key].dtype == torch.bool or key == "shifts"):
        params[key] = torch.tensor([1, 0, 1]).roll(turn).to(params[key].dtype)
    return params


def assert_agrees(name, images, params, against_change=True):
    wanted = expected(name, images, params)
    errors = (transforms.get(name).apply(images, params) - wanted).abs().mean((1, 2, 3))
    assert errors.max() * 255 <= TOLERANCE.get(name, 0.01)
    assert not against_change or errors.mean() <= (wanted - images).abs().mean() / 4


@pytest.mark.parametrize("noise", [0, 0.05], ids=["clean", "noisy"])
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_agrees_at_the_papers_size(name, noise):
    barely_changes = name in ("wavelet", "nl_means") and not noise
    assert_agrees(name, photos(224, 224, noise), draw_both_sides_of_each_coin(name, (224, 224)), not barely_changes)


@pytest.mark.parametrize("size", [(32, 32), (45, 71)], ids=str)
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_agrees_at_other_sizes(name, size):
    assert_agrees(name, photos(*size, 0.05), draw_both_sides_of_each_coin(name, size))


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_tensor_form_agrees(name, use_tensor_forms, monkeypatch):
    monkeypatch.setattr("squall.transforms.denoise.patches.WINDOW_VALUES", 2**21)  # so that it takes several turns
    use_tensor_forms()
    size = (45, 71) if name == "zoom" else (150, 150)  # Drawn for a larger image, the lengths vary more.
    assert_agrees(name, photos(45, 71, 0.05), draw_both_sides_of_each_coin(name, size))


@pytest.mark.parametrize("quality", [1, 30, 100])
@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_follows_libjpeg_beyond_the_drawn_qualities(quality, channels):
    images, params = photos(40, 56)[:, :channels], {"quality": torch.full((3,), quality)}
    assert_agrees("jpeg", images, params, against_change=False)


def test_discs_too_large_for_16_bit_sums():
    assert_agrees("mean", photos(60, 60), {"radius": torch.full((3, 3), 25)})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int32, torch.uint8])
def test_whole_parameters_may_have_any_dtype(dtype):
    clahe, images = transforms.get("clahe"), photos(32, 32)
    params = draw_both_sides_of_each_coin("clahe", (32, 32))
    cast = params | {key: params[key].to(dtype) for key in ("per_channel", "kernel")}
    assert torch.equal(clahe.apply(images, cast), clahe.apply(images, params))


@pytest.mark.parametrize("tensor_form", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("mode", NOISES)
def test_noise_agrees_in_distribution(mode, per_channel, tensor_form, use_tensor_forms):
    if tensor_form:
        use_tensor_forms()
    image = photos(160, 160)[:1] * torch.tensor([1, 1 / 2, 1 / 4])[:, None, None]
    plain, rng = image[0].double().numpy(), np.random.default_rng(0)
    wanted = np.stack([skimage.util.random_noise(part, mode, rng) for part in (plain if per_channel else [plain])])
    params = {"kind": [NOISES.index(mode)], "per_channel": [per_channel]}
    found = transforms.get("noise").apply(image, params).double().numpy()
    changes = [(result.reshape(plain.shape) - plain).ravel() for result in (found, wanted)]
    assert stats.ks_2samp(*changes, method="asymp").statistic < 0.01
    assert changes[0].std() == pytest.approx(changes[1].std(), rel=0.04)


@pytest.mark.parametrize("rate", [0.2, 1, 2.9, 3.1, 10, 40])
def test_poisson_noise_has_poisson_frequencies(rate):
    image = torch.full((1, 1, 300, 300), rate / 128)
    image[0, 0, 0, :100] = torch.linspace(0.5, 1, 100)  # 101 distinct values make white 128 photons.
    noisy = transforms.get("noise").apply(image, {"kind": [1], "per_channel": [False]})
    counts = (noisy[0, 0, 1:] * 128).round().long().flatten()
    frequencies = counts.bincount(minlength=129).numpy() / len(counts)
    assert abs(frequencies.cumsum() - stats.poisson.cdf(range(129), rate)).max() < 0.01


def test_a_seed_gives_the_same_noise_in_the_tensor_form(use_tensor_forms):
    noise, images = transforms.get("noise"), photos(32, 32).repeat(2, 1, 1, 1) / 8
    params = noise.draw(6, (32, 32)) | {"kind": torch.arange(6)}
    from_kernels = noise.apply(images, params)
    use_tensor_forms()
    torch.testing.assert_close(noise.apply(images, params), from_kernels)


def test_noise_is_uncorrelated_across_pixels_channels_and_seeds():
    params = {"kind": [0, 0], "per_channel": [False, False], "seed": [1, 2]}
    first, second = transforms.get("noise").apply(torch.full((2, 3, 128, 128), 0.5), params)
    shifted = [first, second, *(first.roll(1, axis) for axis in range(3))]
    assert (torch.stack(shifted).flatten(1).corrcoef()[0, 1:].abs() < 0.02).all()
