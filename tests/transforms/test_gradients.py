"""The backward passes: against finite differences, against the loss, and kernels against tensor forms."""

import pytest
import torch
from transforms.oracle import photos

from squall import transforms

STEPPED = ["color_precision", "jpeg", "noise", "equalize", "clahe", "median", "mean", "bilateral"]
SMOOTH = [name for name in transforms.names() if name not in STEPPED]


def six_photos(height, width):
    """Away from the ends of the range and from ties, where a transform has no derivative."""
    images = photos(height, width, 0.05).double().repeat(2, 1, 1, 1)
    return images * 0.9 + 0.05 + 0.01 * torch.rand_like(images)


def gradient(function, images, weights):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(function(images), images, weights)[0]


def fixed(name, size, n=6, **chosen):
    transform = transforms.get(name)
    params = transform.draw(n, size) | chosen
    if "per_channel" in params:
        params["per_channel"] = torch.arange(n) % 2
    return lambda images: transform.apply(images, params)


def assert_matches_finite_differences(function, images):
    weights, direction, step = torch.randn_like(images), torch.randn_like(images), 1e-9
    change = (function(images + step * direction) - function(images - step * direction)) / (2 * step)
    slopes = (gradient(function, images, weights) * direction).sum((1, 2, 3))
    torch.testing.assert_close(slopes, (change * weights).sum((1, 2, 3)), rtol=2e-3, atol=0.02)


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_transforms_match_finite_differences(name):
    assert_matches_finite_differences(fixed(name, (33, 41)), six_photos(33, 41))


def test_nl_means_matches_finite_differences_across_blocks_and_patch_sizes():
    function = fixed("nl_means", (224, 224), patch=torch.tensor([3, 5, 7, 9, 5, 7]))
    assert_matches_finite_differences(function, six_photos(50, 66))


def test_noise_matches_finite_differences_where_it_is_smooth():
    function = fixed("noise", (33, 41), kind=torch.tensor([0, 2, 3, 4, 5, 5]))
    assert_matches_finite_differences(function, six_photos(33, 41))


@pytest.mark.parametrize("name", STEPPED)
def test_a_step_along_the_gradient_raises_the_loss(name):
    function, images = (
        fixed(name, (112, 112), **({"kind": torch.arange(6)} if name == "noise" else {})),
        six_photos(64, 64).float(),
    )
    weights = torch.randn_like(images)
    step = gradient(function, images, weights).sign() * 2 / 255
    rise = ((function(images + step) - function(images - step)) * weights).sum((1, 2, 3))
    promised = (gradient(function, images, weights) * 2 * step).sum((1, 2, 3))
    assert (rise > 0.25 * promised).all() and (rise < 2 * promised).all()


@pytest.mark.parametrize(
    "name", ["jpeg", "swirl", "seam_carve", "clahe", "stretch", "median", "mean", "bilateral", "chambolle", "nl_means"]
)
def test_kernels_and_tensor_forms_have_one_gradient(name, use_tensor_forms):
    function, images = fixed(name, (100, 100), 2), six_photos(25, 30)[:2].float()
    weights = torch.randn_like(images)
    from_kernels = gradient(function, images, weights)
    use_tensor_forms()
    assert (gradient(function, images, weights) - from_kernels).norm() < 0.01 * from_kernels.norm()


def test_rounding_passes_the_gradient_straight_through():
    images = photos(16, 16)
    weights = torch.randn_like(images)
    torch.testing.assert_close(gradient(fixed("color_precision", (16, 16), 3), images, weights), weights)


def test_the_median_gives_its_gradient_to_the_pixel_it_chose():
    image = torch.tensor([[10.0, 20, 30], [200, 250, 90], [70, 60, 80]])[None, None] / 255
    centre = (image == image[0, 0, 1, 1]).float()
    found = gradient(fixed("median", (3, 3), 1, radius=torch.ones(1, 3)), image, centre)
    assert found[0, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("name", ["gaussian_blur", "zoom", "swirl", "grey_mix", "median"])
def test_white_pixels_keep_their_gradient(name):
    white = torch.ones(6, 3, 32, 32)
    assert gradient(fixed(name, (32, 32)), white, white).mean() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("radius", [1, 8, 13])
def test_discs_of_any_radius_have_the_tensor_forms_gradient(radius, use_tensor_forms):
    function, images = fixed("bilateral", (100, 100), 2, radius=torch.full((2, 3), radius)), six_photos(45, 50)[:2]
    weights = torch.randn_like(images)
    from_kernels = gradient(function, images, weights)
    use_tensor_forms()
    torch.testing.assert_close(gradient(function, images, weights), from_kernels)


def test_a_large_batch_has_the_gradient_of_a_small_one_on_every_backward_pass(monkeypatch):
    function, images = fixed("swirl", (33, 41), 5), six_photos(33, 41)[:5]
    expected = [gradient(function, images, weights) for weights in (images, 1 - images)]
    monkeypatch.setattr("squall.transforms.images.LARGE_BATCH_VALUES", 0)
    monkeypatch.setattr("squall.transforms.transform.chunk_length", lambda _: 2)
    results = function(images.requires_grad_())
    found = [torch.autograd.grad(results, images, weights, retain_graph=True)[0] for weights in (images, 1 - images)]
    torch.testing.assert_close(found, expected)
