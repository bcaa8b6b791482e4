"""Every public function, attack, objective and transform on the device that TEST_DEVICE names."""

import copy
import os
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from toys import Wrapped, exact_accuracy, inside, linear, noisy
from transforms.test_agreement import draw_both_sides_of_each_coin

import squall
from squall import Linf
from squall.attacks import ATTACKS, PGD, Gust
from squall.runtime.fast import Plan
from squall.runtime.processes import ProcessGroup
from squall.training.job import prepare
from squall.training.learner import CHANGING_OBJECTIVES
from squall.training.objectives import OBJECTIVES
from squall.training.recipe import read_recipe
from squall.training.trainer import Trainer
from squall.transforms import fused

STANDIN = os.environ.get("TEST_DEVICE", "standin") == "standin"
if STANDIN:
    from device import standin_device
DEVICE = standin_device.DEVICE if STANDIN else torch.device("cuda", 0)
THREAT = Linf(0.03)

either_side = pytest.mark.parametrize("side", ["cpu", DEVICE], ids=["data on the host", "data on the device"])
counted = pytest.mark.skipif(not STANDIN, reason="only the stand-in counts")


@pytest.fixture(autouse=True)
def count():
    with standin_device.active() if STANDIN else nullcontext() as count:
        yield count


def moved(model):
    return copy.deepcopy(model).to(DEVICE)


def convnet():
    with squall.seeded(0):
        return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)).eval()


def small_images(count=8):
    return linear(3, (3, 8, 8), count)[1:]


@either_side
def test_an_audit_is_exact_and_gives_its_images_back_where_they_were(side, tmp_path):
    model, images, labels = linear(3, count=16)
    result = squall.audit(moved(model), images.to(side), labels.to(side), threat=THREAT)
    assert result.robust.value == exact_accuracy(model, images, labels, THREAT)
    assert result.trusted
    assert result.adversarial.device == torch.device(side)
    result.save(tmp_path)
    assert squall.Result.load(tmp_path).robust == result.robust


def test_an_audit_repairs_a_random_model_that_leaves_the_device():
    model, images, labels = linear(3, (3, 8, 8), 8)
    net = moved(model)
    defended = Wrapped(lambda x: net(torch.from_numpy(x.detach().cpu().numpy()).to(DEVICE)), net)
    result = squall.audit(noisy(defended, 1e-4), images, labels, threat=THREAT, effort="quick")
    assert result.robust.value == pytest.approx(exact_accuracy(model, images, labels, THREAT), abs=0.05)
    assert not result.diagnosis.failed_repairs.keys() - {"no repair"}
    assert all(check.status != "skipped" for check in result.checks)


def test_an_audit_begun_on_the_host_ends_on_the_device(tmp_path):
    model, images, labels = linear(count=16)

    def interrupt(done, _):
        if done:
            raise KeyboardInterrupt

    settings = {"threat": THREAT, "effort": "quick", "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        squall.audit(noisy(model, 1e-4), images, labels, batch_size=8, progress=interrupt, **settings)
    seen = []
    result = squall.audit(noisy(moved(model), 1e-4), images, labels, progress=lambda n, _: seen.append(n), **settings)
    assert seen == [8, 16]
    assert result.robust.value == pytest.approx(exact_accuracy(model, images, labels, THREAT), abs=0.05)


@either_side
def test_scores_sweeps_and_gradient_statistics(side):
    model, images, labels = linear(count=8)
    data = images.to(side), labels.to(side)
    assert squall.score(moved(model), *data).value == 1
    found = squall.sweep(moved(model), *data, over="eps", values=[0.01, 0.03], threat=THREAT, effort="quick")
    assert found.results[0.03].robust.value == exact_accuracy(model, images, labels, THREAT)
    statistics = squall.gradient_statistics(moved(model), *data, threat=THREAT, steps=3, draws=2)
    assert statistics.summary()["cosine"]["mean"] == pytest.approx(1)


@either_side
@pytest.mark.parametrize(
    ("name", "threat"),
    [(name, squall.L2(0.2)) for name in ATTACKS] + [(name, THREAT) for name in ATTACKS if name not in ("cw", "ddn")],
    ids=str,
)
def test_an_attack_stays_in_its_ball_and_raises_the_margin(name, threat, side):
    model, images, labels = linear(3, count=6)
    settings = {
        "fgsm": {},
        "transfer": {"steps": 3, "source": moved(model)},
        "cw": {"steps": 20, "rounds": 1, "weight": 9},
    }
    attack = ATTACKS[name](**settings.get(name, {"steps": 6}))
    target = noisy(moved(model), 1e-3) if side == "cpu" else moved(model)
    found = attack(target, images.to(side), labels.to(side), threat, seed=0)
    assert found.device == torch.device(side)
    assert inside(found.cpu(), images, threat)
    before, after = (squall.losses.margin(model(each), labels).sum() for each in (images, found.cpu()))
    assert after > before


@pytest.mark.parametrize("name", squall.transforms.names())
def test_a_transform_and_its_gradient_agree_with_the_hosts(name):
    transform, (images, _) = squall.transforms.get(name), linear(3, (3, 16, 16), 2)[1:]
    with squall.seeded(0):
        params, weights = transform.draw(2, (16, 16)), torch.randn_like(images)
    found = []
    for points in (images.clone().requires_grad_(), images.to(DEVICE).requires_grad_()):
        out = transform.apply(points, params)
        found.append([each.cpu() for each in (out, *torch.autograd.grad(out, points, weights.to(out.device)))])
    assert (found[0][0] - found[1][0]).abs().mean() < 2e-3
    assert torch.cosine_similarity(found[0][1].flatten(), found[1][1].flatten(), 0) > 0.98


def test_a_device_without_a_backward_pass_for_grid_sample_gets_the_same_gradient(monkeypatch):
    swirl, images = squall.transforms.get("swirl"), small_images(2)[0].to(DEVICE).requires_grad_()
    params, gradients = swirl.draw(2, (8, 8)), []
    for lacking in ((), (DEVICE.type,)):
        monkeypatch.setattr("squall.transforms.ops.WITHOUT_GRID_BACKWARD", lacking)
        gradients.append(torch.autograd.grad(swirl.apply(images, params).square().sum(), images)[0].cpu())
    torch.testing.assert_close(*gradients)


DEFENCES = {
    "barrage": lambda net, _: nn.Sequential(squall.Barrage(2, exclude=["chambolle"]), net),
    "weight noise": lambda net, _: squall.inject_noise(net, rank=2),
    "activation noise": lambda net, x: squall.inject_noise(net, rank=2, into="activations", example=x[:1]),
    "ensemble": lambda net, _: squall.Ensemble(squall.inject_noise(net, rank=0), members=3),
    "smoothing": lambda net, _: squall.Smoothing(net, sigma=0.25),
}


@pytest.mark.parametrize("name", DEFENCES)
def test_a_deployed_defence_draws_afresh(name):
    images = small_images()[0].to(DEVICE)
    model = DEFENCES[name](moved(convnet()), images)
    first, second = model(images), model(images)
    assert first.device == DEVICE
    assert not torch.equal(first, second)


def test_smoothing_certifies():
    model, images, labels = linear(count=4)
    classes, radii = squall.Smoothing(moved(model), sigma=1e-3).certify(images.to(DEVICE), draws=100)
    assert classes.tolist() == labels.tolist()
    assert (radii > 0).all()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_objective_trains_and_its_run_opens_on_the_host(objective, tmp_path, monkeypatch):
    monkeypatch.setattr("squall.training.folder.Folder.draw", lambda *_: None)
    side = DEVICE if list(OBJECTIVES).index(objective) % 2 else "cpu"
    net, data = convnet(), [each.to(side) for each in small_images(16)]
    settings = {"objective": objective, "epochs": 1, "steps": 2, "batch_size": 8, "validation": 0.25, "device": DEVICE}
    settings |= {"barrage": 1, "exclude": ["denoise"]} if objective in ("advrt", "adapt") else {"noise": "weights"}
    trained = squall.train(moved(net), data, out=tmp_path, **settings)
    assert next(trained.parameters()).device == DEVICE
    head = [each for each in squall.load(tmp_path, net=convnet()).parameters() if each.shape == net[4].weight.shape]
    assert head[0].isfinite().all()
    assert not torch.equal(head[0], net[4].weight)


def trainer(plan=None, **settings):
    recipe = read_recipe({"net": "resnet8", "width": 4, "steps": 2, "batch_size": 8, "validation": 0}, **settings)
    with squall.seeded(0):
        return Trainer(prepare(None, small_images(32), recipe), recipe, ProcessGroup(DEVICE), 0, plan=plan)


graphed_objectives = pytest.mark.parametrize("objective", sorted(OBJECTIVES.keys() - {*CHANGING_OBJECTIVES, "adapt"}))


@counted
@graphed_objectives
def test_a_step_that_is_to_be_a_graph_never_waits_for_the_device(objective, count):
    run = trainer(objective=objective, noise="both")
    batch, before = next(run.training.batches(torch.arange(8), 8)), count.reads.total()
    run.objective(batch).backward()
    assert count.reads.total() == before, count.reads


@pytest.mark.skipif(STANDIN, reason="needs CUDA")
@graphed_objectives
def test_a_graph_trains_as_separate_launches_do(objective, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    graphed, plain = (trainer(plan, objective=objective, noise="weights", lr=0.01) for plan in (None, Plan()))
    losses = [[run.fit(epoch, lambda step: None) for epoch in range(2)] for run in (graphed, plain)]
    assert graphed.learner.graph
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    for part in ("model", "objective"):
        found, expected = (getattr(run, part).state_dict() for run in (graphed, plain))
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)


@counted
@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize("attack", [PGD, Gust])
def test_a_step_seldom_waits_for_the_device(attack, random, count):
    model, images, labels = linear(10, count=16)
    calls = []
    model = noisy(moved(model), 0.01) if random else moved(model)
    model.register_forward_hook(lambda _, inputs, out: calls.append(out.requires_grad and inputs[0].requires_grad))
    with attack(100).task(model, images, labels, Linf(0.005), None, 0) as task:
        before, calls[:] = count.reads.total(), []
        attack(100).run(task)
        assert count.reads.total() - before <= 0.25 * sum(calls), count.reads


@pytest.fixture
def launches(count, monkeypatch):
    """Counts a forward and backward pass. No value is read back, so Triton's kernels need only be counted."""
    pytest.importorskip("triton")
    monkeypatch.setattr(fused, "serve", lambda values, example: True)

    def launch(kernel, grid, *arguments, **_):
        count.launches += 1
        if "counts" in kernel.arg_names and "totals" in kernel.arg_names:  # these are divided by
            arguments[kernel.arg_names.index("counts")].held.fill_(1)

    monkeypatch.setattr(fused, "launch", launch)

    def of(function, images):
        points, before = images.to(DEVICE).requires_grad_(), (count.launches, count.reads.total())
        with squall.seeded(0):
            out = function(points)
        torch.autograd.grad(out, points, torch.ones_like(out))
        assert count.reads.total() == before[1]
        return count.launches - before[0]

    return of


@counted
def test_all_transforms_take_few_launches(launches):
    images, found = torch.rand(3, 3, 224, 224), {}
    for name in squall.transforms.names():
        with squall.seeded(0):
            params = draw_both_sides_of_each_coin(name, (224, 224))
        found[name] = launches(partial(squall.transforms.get(name).apply, params=params), images)
    assert sum(found.values()) < 4000, found


@counted
def test_the_barrages_launches_hardly_grow_with_the_batch(launches):
    few, many = (launches(squall.Barrage(5), torch.rand(size, 3, 8, 8)) for size in (256, 1024))
    assert many < 1.25 * few
