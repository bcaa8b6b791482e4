"""A folder answers for one job only."""

import json
import os
import threading

import numpy as np
import pytest
import torch
from torch import nn
from toys import Wrapped, coin_model, linear

import squall
import squall.evaluation.audit as audit_module
from squall import Linf

NET, IMAGES, LABELS = linear(count=12)
QUICK = {"threat": Linf(0.02), "effort": "quick", "check": False}


class Noise(nn.Module):
    def __init__(self, sigma, secret=False):
        super().__init__()
        self.net, self.sigma, self.secret, self.calls = NET, sigma, secret, 0
        self.eval()

    def forward(self, x):
        self.calls += 1
        source = np.random.default_rng(list(os.urandom(8))) if self.secret else np.random
        return self.net(x + self.sigma * torch.from_numpy(source.standard_normal(x.shape)).float())


def audit(model, out=None, **options):
    return squall.audit(model, IMAGES, LABELS, out=out, **QUICK | options)


@pytest.mark.parametrize("secret", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_a_changed_attribute_is_named_and_a_counter_is_no_change(tmp_path, secret, saved):
    model = Noise(0.1, secret)
    first = audit(model, None if saved else tmp_path)
    first.save(tmp_path)
    assert audit(model, tmp_path).robust == first.robust
    model.sigma = 0.3
    with pytest.raises(squall.InputError, match=r"attribute sigma was 0\.1 and is now 0\.3"):
        audit(model, tmp_path)
    with pytest.raises(squall.InputError, match="attribute sigma"):
        audit(model).save(tmp_path)
    assert squall.Result.load(tmp_path).robust == first.robust


def test_other_code_under_the_same_name_is_refused(tmp_path):
    def attack(scale):
        return squall.attacks.PGD(2, loss=lambda logits, labels: scale * squall.losses.margin(logits, labels))

    audit(NET, tmp_path, attack=attack(1))
    audit(NET, tmp_path, attack=attack(1))
    for other in (attack(-1), squall.attacks.PGD(2, loss=lambda logits, labels: logits[:, 0])):
        with pytest.raises(squall.InputError, match="the attacks' code was different"):
            audit(NET, tmp_path, attack=other)


def test_barrages_that_exclude_other_transforms_differ(tmp_path):
    # With a depth of zero their answers are the same, so only their definitions can tell.
    first, second = (nn.Sequential(squall.Barrage(0, exclude=[name]), NET).eval() for name in ("jpeg", "fft"))
    audit(first, tmp_path)
    with pytest.raises(squall.InputError, match="attribute exclude"):
        audit(second, tmp_path)


@pytest.mark.parametrize(("name", "value"), [("PROTOCOL", 99), ("VERSION", "9.9")])
def test_an_upgrade_does_not_resume(tmp_path, monkeypatch, name, value):
    audit(NET, tmp_path)
    monkeypatch.setattr(audit_module, name, value)
    with pytest.raises(squall.InputError, match=f"is now {value}"):
        audit(NET, tmp_path)


def test_a_sweep_or_a_comparison_keeps_its_table(tmp_path):
    def sweep(sigma, values=(0.01, 0.02), **options):
        return squall.sweep(Noise(sigma), IMAGES, LABELS, over="eps", values=values, **QUICK | options)

    ours, theirs = sweep(0.1, out=tmp_path / "sweep"), sweep(0.3)
    squall.compare({"a": ours.results[0.01], "b": audit(NET, threat=Linf(0.01))}).save(tmp_path / "both")
    before = [(tmp_path / name / "table.csv").read_text() for name in ("sweep", "both")]
    for other, words in [
        (lambda: theirs.save(tmp_path / "sweep"), "attribute sigma"),
        (lambda: sweep(0.3, out=tmp_path / "sweep"), "attribute sigma"),
        (lambda: sweep(0.3, [0.03], out=tmp_path / "sweep"), "values was"),
        (lambda: squall.compare({"a": theirs.results[0.01], "b": ours.results[0.01]}).save(tmp_path / "both"), "a: "),
    ]:
        with pytest.raises(squall.InputError, match=words):
            other()
    assert before == [(tmp_path / name / "table.csv").read_text() for name in ("sweep", "both")]
    sweep(0.1, out=tmp_path / "sweep")


def test_a_second_command_into_a_busy_folder_is_refused_and_the_first_goes_on(tmp_path):
    refusals = []

    def second():
        with pytest.raises(squall.InputError, match="another command is writing") as refusal:
            audit(NET, tmp_path)
        refusals.append(refusal)

    def meanwhile(done, count):
        (thread := threading.Thread(target=second)).start()
        thread.join()

    assert audit(NET, tmp_path, progress=meanwhile).robust == audit(NET).robust
    assert len(refusals) == 2


@pytest.mark.parametrize("damage", [lambda content: content[:100], lambda content: content[:-64] + bytes(range(64))])
def test_a_damaged_batch_is_made_again(tmp_path, damage):
    def interrupt(done, count):
        if done == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(Noise(0.1), tmp_path, batch_size=4, progress=interrupt)
    batch = tmp_path / "unfinished" / "000000.safetensors"
    batch.write_bytes(damage(batch.read_bytes()))
    resumed, whole = audit(Noise(0.1), tmp_path, batch_size=4), audit(Noise(0.1), batch_size=4)
    assert (resumed.robust, resumed.clean, resumed.attacks) == (whole.robust, whole.clean, whole.attacks)


@pytest.mark.parametrize("name", ["report.html", "per_image.csv", "adversarial.safetensors", "outcomes.safetensors"])
def test_a_missing_file_is_made_again(tmp_path, name):
    first = audit(NET, tmp_path).robust
    (tmp_path / name).unlink()
    assert audit(NET, tmp_path).robust == first
    assert (tmp_path / name).exists()
    assert json.loads((tmp_path / "result.json").read_text())["robust"]["value"] == first.value


def test_a_repair_that_raises_is_not_taken_for_a_missing_gradient():
    def refusing(x):
        if x.requires_grad:
            raise RuntimeError("no gradients here")
        return torch.from_numpy(x.flatten(1).numpy()[:, :2].copy())

    result = squall.audit(Wrapped(refusing), IMAGES, LABELS, threat=Linf(0.02), effort="quick")
    assert "RuntimeError: no gradients here" in result.findings[0].message


def test_shared_draws_that_all_went_well_leave_room_for_one_that_does_not():
    images, labels = torch.rand(64, 1, 2, 2), torch.zeros(64, dtype=torch.long)
    shared = squall.audit(coin_model(0.9999, shared=True), images, labels, **QUICK)
    own = squall.audit(Wrapped(lambda x: torch.rand(len(x), 2) - torch.arange(2)), images, labels, **QUICK)
    assert shared.robust.value == own.robust.value == 1
    assert shared.with_retries(8).low < 0.9**8 < own.with_retries(8).low
