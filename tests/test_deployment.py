"""A defence as a server runs it: seeded by its host, forked, threaded, compiled or checkpointed."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Wrapped, linear

import squall

NET, IMAGES, _ = linear(shape=(3, 8, 8), count=4)
DEFENCES = {
    "weights": lambda: squall.inject_noise(NET),
    "activations": lambda: squall.inject_noise(NET, into="activations", example=IMAGES),
    "smoothing": lambda: squall.Smoothing(NET),
    "barrage": lambda: nn.Sequential(squall.Barrage(3), NET),
}


@pytest.fixture(params=DEFENCES)
def model(request):
    return DEFENCES[request.param]().eval()


def test_a_hosts_seed_does_not_repeat_a_draw_and_a_seeded_block_does(model):
    answers = []
    for _ in range(2):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            answers.append(model(IMAGES))
        with squall.seeded(0):
            answers.append(model(IMAGES))
    assert not torch.equal(answers[0], answers[2])
    assert torch.equal(answers[1], answers[3])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_draw_differently(model):
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def work():
        torch.set_num_threads(1)
        with torch.no_grad():
            answers.put(tuple(model(IMAGES).flatten().tolist()))

    model(IMAGES)
    for _ in range(3):
        (worker := context.Process(target=work)).start()
        worker.join(60)
        assert worker.exitcode == 0
    assert len({answers.get() for _ in range(3)}) == 3


def test_threads_share_a_model_and_each_call_has_its_own_draw(model):
    with squall.seeded(0), ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: model(IMAGES).detach(), range(300)))
    assert len(torch.stack(answers).unique(dim=0)) == 300
    assert all(isinstance(weight, nn.Parameter) for weight in model.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("seeded", [False, True])
def test_a_checkpointed_call_is_run_again_under_the_same_draw(model, reentrant, seeded):
    answers, points = [], IMAGES.clone().requires_grad_()

    def call(images):
        answers.append(model(images))
        return answers[-1].sin()

    with squall.seeded(0) if seeded else torch.enable_grad():
        out = checkpoint(call, points, use_reentrant=reentrant)
    out.sum().backward()
    assert len(answers) == 2
    assert torch.equal(*answers)


@pytest.mark.parametrize("name", ["weights", "smoothing"])
def test_a_compiled_defence_is_unpredictable_too(name):
    torch.compiler.reset()
    model, answers = torch.compile(DEFENCES[name]().eval(), backend="aot_eager", fullgraph=True), []
    for _ in range(2):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            answers.append(model(IMAGES))
    assert not torch.equal(*answers)


def test_a_noisy_model_can_be_copied_and_pickled():
    model = DEFENCES["weights"]()
    model(IMAGES)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with squall.seeded(0):
            expected = model(IMAGES)
        with squall.seeded(0):
            assert torch.equal(other(IMAGES), expected)


def test_a_model_that_reseeds_gets_no_certificate_on_its_boundary():
    def reseeding(x):
        torch.manual_seed(0)
        return NET(x)

    on_boundary = torch.full((32, 3, 8, 8), 0.5)
    with squall.seeded(0):
        classes, radii = squall.Smoothing(Wrapped(reseeding, NET)).certify(on_boundary, draws=300, choice_draws=20)
    assert (classes == -1).all()
    assert not radii.any()


def test_too_few_draws_for_alpha_are_refused():
    smoothed = squall.Smoothing(NET, sigma=0.001)
    with pytest.raises(squall.InputError, match=r"draws=9 would abstain on every image.*give 10"):
        smoothed.certify(IMAGES, draws=9)
    with pytest.raises(squall.InputError, match="give 11"):
        smoothed.predict(IMAGES, draws=10)
    assert (smoothed.certify(IMAGES, draws=10).classes >= 0).all()
    assert (smoothed.predict(IMAGES, draws=11) >= 0).all()
