"""Every transform on every kind of image, and in every mode that a caller may be in."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transforms.oracle import photos

from squall import transforms
from squall.runtime import seeding
from squall.transforms import images as image_forms
from squall.transforms.denoise import variation

every_transform = pytest.mark.parametrize(
    "transform", [*map(transforms.get, transforms.names())], ids=transforms.names()
)


def awkward_images(channels, height, width):
    """Black, white, flat, nearly flat, two-valued, grey, one bright pixel, and random."""
    random = torch.rand(channels, height, width)
    spike = (random == random.max()).float()
    flat = [torch.full_like(random, level) for level in (0, 1, 0.5)]
    return torch.stack([*flat, 0.5 + 1e-7 * random, random.round(), random[:1].expand_as(random), spike, random])


def assert_sound(transform, images):
    images, before = images.clone().requires_grad_(), images
    results = transform.apply(images, transform.draw(len(images), images.shape[-2:]))
    assert (results.shape, results.dtype) == (images.shape, images.dtype)
    assert 0 <= results.min() <= results.max() <= 1
    assert torch.autograd.grad(results, images, torch.randn_like(results))[0].isfinite().all()
    assert torch.equal(images, before)


@every_transform
@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 2, 7), (1, 28, 28), (3, 33, 17), (3, 1, 300)], ids=str)
def test_awkward_images_give_finite_values_and_gradients(transform, shape):
    assert_sound(transform, awkward_images(*shape))


@every_transform
def test_tensor_forms_cope_with_awkward_images(transform, use_tensor_forms):
    use_tensor_forms()
    for shape in ((1, 1, 1), (3, 5, 3)):
        assert_sound(transform, awkward_images(*shape))


@every_transform
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(transform, dtype):
    images = awkward_images(3, 16, 16)
    assert_sound(transform, torch.cat([images, images * 1e-4]).to(dtype))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(transforms.names()),
    st.sampled_from([1, 3]),
    st.integers(1, 70),
    st.integers(1, 70),
    st.integers(0, 999),
)
def test_any_size_works(name, channels, height, width, seed):
    with seeding.seeded(seed):
        assert_sound(transforms.get(name), awkward_images(channels, height, width)[-4:])


@every_transform
def test_lengths_may_exceed_the_image(transform):
    params = transform.draw(3, (5, 6) if transform.name == "fft" else (224, 224))
    assert transform.apply(photos(5, 6), params).isfinite().all()


@every_transform
def test_an_image_depends_on_its_own_row_only(transform, monkeypatch):
    images = photos(40, 56, 0.05).repeat(3, 1, 1, 1)
    params = transform.draw(len(images), (40, 56))
    together = transform.apply(images, params)
    monkeypatch.setattr(image_forms, "CACHED_VALUES", 1)
    assert (transform.apply(images, params) - together).abs().mean((1, 2, 3)).max() < 1e-5


@every_transform
def test_the_callers_modes_change_nothing(transform):
    images = photos(20, 24, 0.05)
    with torch.inference_mode():
        params = transform.draw(3, (20, 24))
        wanted = transform.apply(images, params)
    state, tracked = torch.get_rng_state(), images.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        results = [transform.apply(tracked, params)]
    with torch.no_grad():
        results.append(transform.apply(tracked, params))
    results.append(transform.apply(images.contiguous(memory_format=torch.channels_last), params))
    assert all(torch.equal(result, wanted) for result in results)
    assert torch.equal(torch.get_rng_state(), state)


@every_transform
def test_the_backward_pass_takes_autocast_and_channels_last(transform):
    images = photos(20, 24, 0.05).clone().requires_grad_()
    results, weights = transform.apply(images, transform.draw(3, (20, 24))), torch.randn_like(images)
    (wanted,) = torch.autograd.grad(results, images, weights, retain_graph=True)
    with torch.autocast("cpu", torch.bfloat16):
        (found,) = torch.autograd.grad(results, images, weights.contiguous(memory_format=torch.channels_last))
    assert (found - wanted).norm() < 0.05 * wanted.norm()


class OneDevice(TorchDispatchMode):
    """Refuses operations on tensors of two devices, as a GPU does and the meta device often does not."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        flat = [part for arg in args for part in (arg if isinstance(arg, list) else [arg])]
        assert len({part.device for part in flat if torch.is_tensor(part) and part.ndim}) <= 1, function
        return function(*args, **kwargs or {})


@every_transform
def test_nothing_is_read_back_from_the_device(transform, monkeypatch):
    """The meta device holds no values, so any attempt to read one, or to shape a tensor by one, raises."""
    monkeypatch.setattr(variation, "ITERATIONS", 2 * variation.SEGMENT)
    images, params = torch.empty(6, 3, 13, 14, device="meta", requires_grad=True), transform.draw(6, (13, 14))
    params |= {key: torch.arange(6) % cases for key, cases in (("kind", 6), ("per_channel", 2)) if key in params}
    with OneDevice():
        assert torch.autograd.grad(transform.apply(images, params).sum(), images)[0].shape == images.shape


@every_transform
def test_one_channel_skips_what_needs_colour(transform):
    images = photos(32, 32, 0.05)[:, :1].repeat(3, 1, 1, 1)
    unchanged = torch.equal(transform.apply(images, transform.draw(9, (32, 32))), images)
    assert unchanged == (transform.group in ("color", "grey"))


@every_transform
def test_no_images(transform):
    assert transform.apply(torch.empty(0, 3, 8, 8), transform.draw(0, (8, 8))).shape == (0, 3, 8, 8)


@pytest.mark.parametrize("name", ["wavelet", "nl_means", "chambolle", "stretch", "median"])
def test_a_flat_image_stays_as_it_is(name):
    transform, flat = transforms.get(name), torch.full((4, 3, 32, 32), 0.4)
    torch.testing.assert_close(transform.apply(flat, transform.draw(4, (32, 32))), flat)
