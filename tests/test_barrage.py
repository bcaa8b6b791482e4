"""The barrage: what it draws, how it applies a draw, and its gradient modes."""

import copy
import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from scipy import stats
from transforms.oracle import photos

from squall import Barrage, InputError, transforms
from squall.defenses.barrage import Draw
from squall.runtime import seeding

IMAGES = photos(32, 32, 0.02).repeat(4, 1, 1, 1)
SIZE = (4, 4)


@pytest.fixture(autouse=True)
def _same_draws():
    with seeding.seeded(0):
        yield


def groups_of(draw):
    return [[transforms.get(name).group for name in names] for names in draw.names]


def test_groups_are_distinct_and_uniform_at_every_place():
    sequences = groups_of(Barrage(5).draw(3000, SIZE))
    assert {len(set(groups)) for groups in sequences} == {5}
    for place in zip(*sequences, strict=True):
        counts = Counter(place)
        assert len(counts) == 10 and stats.chisquare(list(counts.values())).pvalue > 1e-4


def test_a_groups_transforms_are_equally_likely():
    uses = Counter(name for names in Barrage(10).draw(2000, SIZE).names for name in names)
    for members in transforms.groups().values():
        assert [uses[name] for name in members] == pytest.approx([2000 / len(members)] * len(members), rel=0.2)


def test_above_ten_groups_are_drawn_with_replacement():
    sequences = groups_of(Barrage(12).draw(1000, SIZE))
    assert {len(groups) for groups in sequences} == {12}
    assert sum(len(set(groups)) for groups in sequences) / 1000 == pytest.approx(10 * (1 - 0.9**12), abs=0.15)


def test_each_image_draws_its_own_k_from_a_range():
    depths = Counter(map(len, Barrage((0, 5)).draw(1200, SIZE).names))
    assert sorted(depths) == [0, 1, 2, 3, 4, 5] and stats.chisquare(list(depths.values())).pvalue > 1e-4


def test_one_channel_images_get_k_transforms_that_need_no_colour():
    barrage = Barrage(8)
    with barrage.record() as draws:
        barrage(IMAGES[:, :1])
    assert all(set(groups) == set(transforms.groups()) - {"color", "grey"} for groups in groups_of(draws[0]))


def test_k_of_zero_changes_nothing():
    assert torch.equal(Barrage(0)(IMAGES), IMAGES)


def test_it_applies_each_images_transforms_in_order():
    # Without the transforms that round, a batch and a single image agree to the last few bits.
    smooth = ["swirl", "fft", "zoom", "xyz", "yuv", "grey_one", "gaussian_blur"]
    barrage = Barrage((0, 9), transforms=smooth)
    draw, used = barrage.draw(len(IMAGES), (32, 32)), Counter()
    for image, names, result in zip(IMAGES, draw.names, barrage(IMAGES, draw), strict=True):
        for name in names:
            row = {key: values[used[name]][None] for key, values in draw.params[name].items()}
            image = transforms.get(name).apply(image[None], row)[0]
            used[name] += 1
        torch.testing.assert_close(result, image, atol=1e-4, rtol=0)


def test_every_call_and_every_image_differ_in_eval_mode_too():
    barrage = Barrage().eval()
    results = torch.cat([barrage(IMAGES), barrage(IMAGES)])
    assert len(results.flatten(1).unique(dim=0)) == len(results)


def test_a_seeded_block_decides_the_draw():
    results = []
    for _ in range(2):
        with seeding.seeded(1):
            results.append(Barrage(10)(IMAGES))
    assert torch.equal(*results)


def test_recorded_calls_replay_inside_a_model():
    model = torch.nn.Sequential(Barrage(10), torch.nn.Flatten())
    with model[0].record() as draws, torch.inference_mode():
        first, second = model(IMAGES), model(IMAGES)
    images = IMAGES.clone().requires_grad_()
    with model[0].replay(draws):
        assert all(torch.equal(model(images), wanted) for wanted in (first, second, first))
    assert not torch.equal(model(IMAGES), second) and len(draws) == 2


def test_exclude_takes_transforms_and_groups():
    barrage = Barrage(**json.loads('{"k": [3, 7], "exclude": ["denoise", "jpeg", "zoom"]}'))
    used = set(copy.deepcopy(barrage).draw(500, SIZE).params)
    assert used == set(transforms.names()) - {"jpeg", "zoom", *transforms.groups()["denoise"]}
    assert barrage.k == (3, 7)


def test_users_add_and_replace_transforms():
    invert = transforms.Transform("invert", "negative", lambda images: 1 - images)
    coarse = transforms.get("jpeg").with_ranges(quality=(10, 10))
    draw = Barrage(11, transforms=[*transforms.names(), invert, coarse]).draw(20, SIZE)
    assert all(names.count("invert") == 1 for names in draw.names)
    assert draw.params["jpeg"]["quality"].tolist() == [10] * 20
    assert torch.equal(Barrage(1, transforms=[invert])(IMAGES), 1 - IMAGES)


def test_gradient_modes_share_the_forward_value():
    barrage, images, weights = Barrage(10), IMAGES.clone().requires_grad_(), torch.randn_like(IMAGES)
    draw = barrage.draw(len(images), (32, 32))
    exact = barrage(images, draw)
    barrage.gradient = "identity"
    identity = barrage(images, draw)
    assert torch.equal(exact, identity)
    assert torch.equal(torch.autograd.grad(identity, images, weights)[0], weights)


def test_the_exact_gradient_climbs_faster_than_the_identity():
    barrage, weights, rises = Barrage(5), torch.randn_like(IMAGES), {}
    with barrage.replay(barrage.draw(len(IMAGES), (32, 32))):
        for barrage.gradient in ("exact", "identity"):
            images = IMAGES.clone().requires_grad_()
            step = torch.autograd.grad(barrage(images), images, weights)[0].sign() * 2 / 255
            rises[barrage.gradient] = ((barrage((IMAGES + step).clamp(0, 1)) - barrage(IMAGES)) * weights).sum()
    assert rises["exact"] > 1.5 * rises["identity"] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_deep_barrages_of_flat_images_stay_finite(dtype):
    images = torch.linspace(0, 1, 16).view(16, 1, 1, 1).repeat(1, 3, 15, 22).to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        results = Barrage(30)(images)
    results.sum().backward()
    assert results.dtype == dtype and 0 <= results.min() <= results.max() <= 1
    assert images.grad.isfinite().all()


def test_a_large_batch_gets_the_same_values_and_gradients():
    invert = transforms.Transform("invert", "negative", lambda images: 1 - images)
    images = torch.rand(5, 3, 600, 500, requires_grad=True)
    names = [["invert"] * times for times in (1, 0, 3, 2, 1)]
    results = Barrage(transforms=[invert])(images, Draw((600, 500), names, {}))
    signs = torch.tensor([-1.0, 1, -1, 1, -1]).view(5, 1, 1, 1)
    torch.testing.assert_close(results, 0.5 + signs * (images - 0.5))
    assert torch.equal(torch.autograd.grad(results, images, images)[0], signs * images)
    assert torch.equal(invert.apply(images, {}), 1 - images)


def test_bytes_are_scaled_and_slight_overshoots_clipped():
    assert torch.equal(Barrage(0)(torch.full((1, 1, 2, 2), 255, dtype=torch.uint8)), torch.ones(1, 1, 2, 2))
    assert Barrage(0)(IMAGES + 0.01).max() == 1


def test_nothing_is_read_back_from_the_device():
    images = torch.empty(4, 3, 16, 16, device="meta", requires_grad=True)
    Barrage(10, exclude=["chambolle"])(images).sum().backward()  # Its 200 iterations have a test of their own.
    assert images.grad.shape == images.shape


def test_it_runs_inside_a_compiled_model():
    model = torch.nn.Sequential(Barrage(10), torch.nn.Flatten())
    with model[0].record() as draws:
        compiled = torch.compile(model, backend="eager")(IMAGES)
    assert torch.equal(compiled, model[0](IMAGES, draws[0]).flatten(1))


def test_numba_waits_until_a_kernel_is_needed():
    script = "import sys, squall; squall.Barrage(); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Barrage(-1), "k=-1 .* give 0 or more"),
        (lambda: Barrage(2.5), "k=2.5"),
        (lambda: Barrage((5, 2)), r"k=\(5, 2\)"),
        (lambda: Barrage(exclude=["seams"]), "exclude holds 'seams'.*seam_carve"),
        (lambda: Barrage(transforms=["jpeg"], exclude="jpeg"), "leave no transform"),
        (lambda: Barrage(gradient="bpda"), "gradient='bpda'.*exact, identity, learned"),
        (lambda: Barrage(gradient="learned"), "needs surrogates=FOLDER"),
        (lambda: Barrage()(IMAGES[0]), r"shape \(3, 32, 32\)"),
        (lambda: Barrage()(IMAGES.permute(0, 2, 3, 1)), "if the channels come last"),
        (lambda: Barrage()(IMAGES.numpy()), "images is a ndarray"),
        (lambda: Barrage()(IMAGES.long()), "dtype torch.int64"),
        (lambda: Barrage()(IMAGES * 255), r"range from 0 to 255, outside \[0, 1\]"),
        (lambda: Barrage()((IMAGES - 0.5) / 0.25), "normalise after"),
        (lambda: Barrage()(IMAGES * torch.nan), "range from nan"),
        (lambda: Barrage(transforms=["hsv"])(IMAGES[:, :1]), "all need colour"),
        (lambda: Barrage()(IMAGES, Barrage().draw(2, (32, 32))), "draw is for 2 images"),
        (lambda: Barrage(exclude=["jpeg"])(IMAGES, Barrage(10).draw(12, (32, 32))), "draw uses 'jpeg'"),
    ],
)
def test_mistakes_name_their_cure(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_threads_give_large_images_what_one_thread_does(mode, two_threads, monkeypatch):
    barrage, images = Barrage((0, 5)), torch.rand(24, 3, 24, 24, dtype=torch.float64)
    with seeding.seeded(0):
        draw = barrage.draw(len(images), (24, 24))
    expected = barrage(images, draw)
    monkeypatch.setattr("squall.defenses.barrage.THREADED_VALUES", 0)
    assert barrage(images.clone().requires_grad_(), draw).requires_grad
    monkeypatch.setattr(Barrage, "_run", None)
    with mode():
        assert torch.allclose(barrage(images.clone(), draw), expected)
