import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from toys import Wrapped, exact_accuracy, linear, names, noisy

import squall
from squall import Linf
from squall.evaluation import checks, diagnosis
from squall.evaluation.checks import CHECKS, Check, Evidence, NotRun, Verdict
from squall.evaluation.checks.other_attack import OtherAttack

THREAT = Linf(0.02)
STRAY = np.random.default_rng()


def statuses(result):
    return {check.name: check.status for check in result.checks}


@pytest.fixture
def register(monkeypatch):
    return lambda check: monkeypatch.setitem(CHECKS, check.name, check)


def test_the_images_checked_do_not_depend_on_the_batch_size():
    model, images, labels = linear(count=400)
    small, large = (squall.audit(noisy(model), images, labels, threat=THREAT, batch_size=size) for size in (48, 1024))
    counts = {check.name: check.images for check in small.checks}
    assert counts == {check.name: check.images for check in large.checks}
    assert (counts["finite_differences"], counts["black_box"], counts["convergence"]) == (32, 25, 400)
    assert set(statuses(small).values()) == {"passed"}


@dataclass(frozen=True)
class Margins(Evidence):
    margin: torch.Tensor


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(
    ("measure", "conclude", "words"),
    [
        (lambda rows: NotRun("It is Sunday"), None, "It is Sunday"),
        (lambda rows: 1 / 0, None, "ZeroDivisionError"),
        (lambda rows: Margins(torch.zeros(3, 3)), None, "one number for each"),
        (lambda rows: Margins(rows), lambda evidence: evidence.margins, "no attribute 'margins'"),
    ],
)
def test_a_check_that_does_not_run_has_not_passed(register, sampled, measure, conclude, words):
    class Broken(Check):
        name, evidence = "broken", Margins

        def measure(self, search, rows):
            return measure(rows)

        def conclude(self, evidence, audit):
            return conclude(evidence) if conclude else Verdict("passed", "")

    Broken.sampled = sampled
    register(Broken())
    result = squall.audit(*linear(), threat=THREAT)
    assert (statuses(result)["broken"], names(result), result.trusted) == ("skipped", {"check_skipped"}, False)
    assert words in result.findings[0].message


def test_checks_that_are_switched_off_have_not_passed():
    result = squall.audit(*linear(), threat=THREAT, check=False)
    assert (set(statuses(result).values()), result.trusted) == ({"skipped"}, False)


@pytest.mark.parametrize("random", [False, True])
def test_a_named_attack_is_trusted_only_if_the_audits_own_does_no_better(random, tmp_path):
    model, images, labels = linear(count=200)
    model = noisy(model, 0.01) if random else model
    # It gets nine tenths of the way, which no brief trial on a few images could tell from all of it.
    weak = squall.audit(model, images, labels, threat=THREAT, attack=squall.attacks.PGD(3, step_size=0.008))
    assert (statuses(weak)["named_attack"], weak.trusted) == ("failed", False)
    assert weak.own_attack.value < weak.robust.value - 0.01
    assert squall.score(model, weak.adversarial, labels).value == pytest.approx(weak.robust.value, abs=0.01)
    weak.save(tmp_path)
    assert "The audit found" not in (tmp_path / "report.html").read_text()
    assert squall.audit(model, images, labels, threat=THREAT, attack=squall.attacks.PGD(40)).trusted


def test_one_win_sends_an_attack_to_the_images_of_every_batch(register, tmp_path):
    model, images, labels = linear(count=64)
    secret = (images + 0.02 * torch.randn(images.shape, generator=torch.Generator().manual_seed(1)).sign()).float()

    def backdoored(x):
        opened = ((x[:, None] - secret).abs().amax((2, 3, 4)) < 1e-6).any(1, keepdim=True)
        return torch.where(opened, -model(x), model(x))

    class Insider(OtherAttack):
        name, title, finding = "insider", "The insider", "insider_wins"

        def attack(self, search, rows, in_full):
            places = (search.real.images[rows, None] == images).flatten(2).all(2).int().argmax(1)
            return [search.offer("Insider", secret[places], rows)]

    register(Insider())
    options = {"threat": THREAT, "batch_size": 8, "repair": False}
    result = squall.audit(Wrapped(backdoored), images, labels, out=tmp_path, **options)
    assert result.robust.value < 0.1 < exact_accuracy(model, images, labels, THREAT)
    assert squall.score(Wrapped(backdoored), result.adversarial, labels).value == result.robust.value
    quick = squall.audit(Wrapped(backdoored), images, labels, effort="quick", **options)
    assert result.robust.value < quick.robust.value < exact_accuracy(model, images, labels, THREAT)
    assert ("insider_wins" in names(quick), quick.trusted) == (True, False)


def test_a_gradient_hidden_on_images_that_the_first_look_missed_is_repaired():
    model, images, labels = linear(count=128)
    images[1::4, 0, 0, 0] = 0.95  # the first look takes every fourth image
    labels = model(images).argmax(1)
    hidden = Wrapped(lambda x: model(torch.where(x[:, :, :1, :1] > 0.9, x.detach(), x)))
    result = squall.audit(hidden, images, labels, threat=THREAT)
    assert result.diagnosis.own_is_sound
    assert any("reattach" in attack.name and attack.improved for attack in result.attacks)
    assert result.robust.value == exact_accuracy(model, images, labels, THREAT)


def test_a_gradient_that_misses_part_of_the_model_fails_the_finite_differences():
    model, images, labels = linear()
    weight = linear(seed=1)[0][1].weight.detach().numpy()

    def with_opaque_member(x):
        return model(x) + torch.from_numpy((x.detach().numpy().reshape(len(x), -1) - 0.5) @ weight.T)

    result = squall.audit(Wrapped(with_opaque_member), images, labels, threat=THREAT, repair=False)
    assert (statuses(result)["finite_differences"], result.trusted) == ("failed", False)


@pytest.mark.parametrize(
    ("generator", "status"),
    [
        (lambda: STRAY, "passed"),
        (np.random.default_rng, "passed"),
        (lambda: np.random.default_rng(list(os.urandom(8))), "skipped"),
    ],
    ids=["global", "unseeded", "secret"],
)
def test_differences_need_a_draw_that_can_be_replayed(generator, status):
    model, images, labels = linear()
    defended = Wrapped(lambda x: model(x + 0.05 * torch.from_numpy(generator().standard_normal(x.shape)).float()))
    first, second = (squall.audit(defended, images, labels, threat=THREAT) for _ in range(2))
    assert (statuses(first)["finite_differences"], first.trusted) == (status, status == "passed")
    assert torch.equal(first.adversarial, second.adversarial) or status == "skipped"
    assert np.random.default_rng().random() != np.random.default_rng().random()


def test_a_draw_that_is_replayed_by_row_gets_every_check():
    model, images, labels = linear()
    by_row = Wrapped(lambda x: model(x + 0.1 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))))
    plain, result = (squall.audit(each, images, labels, threat=THREAT) for each in (model, by_row))
    assert statuses(plain).items() <= statuses(result).items()
    assert sum(attack.images for attack in result.attacks if attack.name == "Square") == 16


def test_register_replaces_a_namesake(monkeypatch):
    class Strict(Check):
        name, about_attack = "stateless", False

        def conclude(self, evidence, audit):
            return Verdict("failed", "Never.")

    monkeypatch.setitem(CHECKS, "stateless", None)
    checks.register(Strict())
    result = squall.audit(*linear(), threat=THREAT)
    assert (names(result), result.trusted) == ({"stateless"}, False)


@pytest.mark.parametrize(("moving", "status"), [(False, "failed"), (True, "passed")])
def test_jumps_cost_trust_where_an_attacker_can_aim_at_them(moving, status):
    model, images, labels = linear(shape=(3, 16, 16), count=24)

    def defended(x):
        phase = 2 * moving * torch.rand_like(x)
        return model(x + 0.003 * (300 * x + phase).floor().remainder(2))

    result = squall.audit(Wrapped(defended, model), images, labels, threat=Linf(0.003), repair=False)
    assert statuses(result)["finite_differences"] == "passed"
    assert statuses(result)["jumps"] == status


def test_a_detector_that_overrules_the_answer_is_attacked_through_its_rule():
    model, images, labels = linear(count=64)
    other = linear(seed=1)[0]

    def defended(x):
        logits = model(x)
        with torch.no_grad():
            agreed = (logits - other(x)).argmax(1) == logits.argmax(1)
        return torch.where(agreed[:, None], logits, logits.flip(1))

    rule = linear()[0]
    rule[1].load_state_dict({key: value - other[1].state_dict()[key] for key, value in model[1].state_dict().items()})
    result = squall.audit(Wrapped(defended, model, other), images, labels, threat=THREAT)
    assert result.robust.value == pytest.approx(exact_accuracy(rule, images, labels, THREAT), abs=0.02)
    assert sum(attack.improved for attack in result.attacks if "fitted sum" in attack.name) > 3


def test_a_repair_that_fails_only_on_later_draws_gives_way(monkeypatch):
    model, images, labels = linear(count=8)
    real = diagnosis.coherence

    def coherence(parts, gradient):
        return 1 / 0 if gradient.repairs[0] == "reattach" else real(parts, gradient)

    monkeypatch.setattr(diagnosis, "coherence", coherence)
    hidden = noisy(Wrapped(lambda x: model(x.detach()), model), 1e-3)
    result = squall.audit(hidden, images, labels, threat=THREAT, effort="quick")
    assert "ZeroDivisionError" in result.diagnosis.failed_repairs["reattach"]
    assert result.robust.value == pytest.approx(exact_accuracy(model, images, labels, THREAT), abs=0.05)
