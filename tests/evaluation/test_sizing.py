import pytest
import torch
from toys import Wrapped, linear

import squall
from squall import losses
from squall.attacks.gradients import Backprop
from squall.attacks.repairs import repaired
from squall.evaluation import sizing
from squall.runtime import memory
from squall.runtime.recompute import Window, bytes_an_image, recomputing

NET, IMAGES, LABELS = linear(count=12)
STEPS = 60
IMAGE_BYTES = IMAGES[0].nbytes


def purifier(x):
    for _ in range(STEPS):
        x = x + 1e-3 * (x + torch.randn_like(x)).sin()  # each sine keeps its input
    return NET(x)


def langevin(x):
    x = x.clone()
    for _ in range(STEPS // 3):
        point = x.detach().requires_grad_()
        with torch.enable_grad():
            x = point.data - 1e-3 * torch.autograd.grad((point + torch.randn_like(x)).cos().sum(), point)[0]
    return NET(x)


@pytest.mark.parametrize("limit", [0, 10**9])
def test_what_a_pass_keeps_is_measured_without_the_weights(limit):
    assert bytes_an_image(purifier, IMAGES[:1], limit) == (STEPS + 1) * IMAGE_BYTES


@pytest.mark.parametrize("model", [purifier, repaired(langevin, ["reattach"])])
def test_recomputing_gives_the_same_gradient_and_leaves_the_generators_alone(model, monkeypatch):
    def read():
        with squall.seeded(0):
            return Backprop(model, losses.margin)(IMAGES, LABELS).gradient, torch.rand(1)

    expected, runs, run = read(), [], Window.run
    monkeypatch.setattr(Window, "run", lambda self, *given, **named: runs.append(self) or run(self, *given, **named))
    with recomputing(IMAGES.nbytes):
        found = read()
    assert all(map(torch.equal, found, expected))
    assert found[0].all()
    assert len(runs) > 1


@pytest.mark.parametrize(("fitting", "size"), [(5.5, 5), (0.1, 2)])
def test_the_batch_follows_the_memory_that_the_model_needs(fitting, size, monkeypatch):
    monkeypatch.setattr(memory, "HOST_LIMIT", int(fitting * (STEPS + 1) * IMAGE_BYTES))
    largest = []

    def model(x):
        largest.append(len(x) * x.requires_grad)
        return purifier(x)

    settings = {"threat": squall.Linf(0.3), "effort": "quick", "check": False}
    result = squall.audit(Wrapped(model, NET), IMAGES[:6], LABELS[:6], **settings)
    assert result.settings["batch_size"] == size
    assert max(largest) == max(size, 3)  # measuring takes three, and holds no more than the limit
    assert result.robust.value == 0


def test_every_process_gets_a_batch():
    assert sizing.batch_size(IMAGES, 10**6, 1000, 8, None) == 125


def test_a_long_audit_says_how_long_it_will_take(monkeypatch, caplog):
    squall.audit(NET, IMAGES, LABELS, threat=squall.Linf(0.01), effort="quick")
    assert not caplog.text
    monkeypatch.setattr("squall.runtime.progress.LONG", 0)
    squall.audit(NET, IMAGES, LABELS, threat=squall.Linf(0.01), effort="quick")
    assert "will take roughly" in caplog.text
