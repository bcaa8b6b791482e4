import csv
import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from toys import Wrapped, inside, linear, noisy

import squall
from squall import L2, Linf
from squall.data import open_data
from squall.runtime import files

THREAT = Linf(0.02)
STORED = Path(__file__).parent / "format-1"


def figures(folder):
    summary = json.loads((folder / "result.json").read_text())
    del summary["about"]["seconds"]
    return summary, (folder / "adversarial.safetensors").read_bytes(), (folder / "per_image.csv").read_text()


def audit(out, progress=None, sigma=0.05, **options):
    model, images, labels = linear()
    settings = {"threat": THREAT, "effort": "quick", "batch_size": 16} | options
    return squall.audit(noisy(model, sigma), images, labels, out=out, progress=progress, **settings)


def test_a_saved_result_has_the_promised_files_and_opens_whole(tmp_path):
    result = audit(None)
    result.save(tmp_path)
    summary = json.loads((tmp_path / "result.json").read_text())
    assert (summary["format"], summary["images"], summary["threat"]) == (1, 40, {"norm": "linf", "eps": 0.02})
    assert summary["robust"] == {"value": result.robust.value, "low": result.robust.low, "high": result.robust.high}
    assert (summary["findings"], summary["trusted"]) == ([], True)
    assert torch.equal(
        safetensors.torch.load_file(tmp_path / "adversarial.safetensors")["adversarial"], result.adversarial
    )
    rows = list(csv.DictReader((tmp_path / "per_image.csv").read_text().splitlines()))
    assert np.mean([float(row["robust"]) for row in rows]) == pytest.approx(result.robust.value)
    page = (tmp_path / "report.html").read_text()
    assert f"{result.robust.value:.1%}" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)

    loaded = squall.Result.load(tmp_path)
    assert loaded.to_json() == result.to_json()
    loaded.save(tmp_path)
    assert torch.equal(squall.Result.load(tmp_path).adversarial, result.adversarial)


def test_a_result_of_format_1_opens_with_its_figures(tmp_path):
    stored, result = json.loads((STORED / "result.json").read_text()), squall.Result.load(STORED)
    for name in ("clean", "robust", "plain_pgd"):
        assert result.to_json()[name] == pytest.approx(stored[name])
    result.save(tmp_path)
    assert (tmp_path / "adversarial.safetensors").read_bytes() == (STORED / "adversarial.safetensors").read_bytes()


def test_a_later_format_is_refused(tmp_path):
    shutil.copytree(STORED, tmp_path / "later")
    (tmp_path / "later" / "result.json").write_text('{"format": 2}')
    with pytest.raises(squall.InputError, match=r"format 2.*upgrade"):
        squall.Result.load(tmp_path / "later")


def test_an_interrupted_audit_resumes_to_the_same_result(tmp_path):
    def interrupt(done, count):
        if done == 32:
            raise KeyboardInterrupt

    audit(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        audit(tmp_path / "broken", interrupt)
    seen = []
    audit(tmp_path / "broken", lambda done, count: seen.append(done))
    assert seen == [32, 40]
    assert figures(tmp_path / "broken") == figures(tmp_path / "whole")
    audit(tmp_path / "broken", lambda done, count: pytest.fail("a finished audit ran again"))


@pytest.mark.parametrize("writes", range(10))
def test_a_full_disk_at_any_write_loses_nothing(tmp_path, monkeypatch, writes):
    calls = iter(range(100))

    def fsync(file):
        if next(calls) == writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(files.os, "fsync", fsync)
        audit(tmp_path)
    assert torch.equal(audit(tmp_path).adversarial, audit(None).adversarial)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"threat": Linf(0.1)}, "threat was"),
        ({"sigma": 0.2}, "attribute function was different; .*answers differently"),
    ],
)
def test_other_settings_into_a_folder_are_refused(tmp_path, change, message):
    audit(tmp_path)
    before = figures(tmp_path)
    with pytest.raises(squall.InputError, match=message):
        audit(tmp_path, **change)
    assert figures(tmp_path) == before


def test_another_programs_report_is_not_replaced(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(squall.InputError, match="already holds"):
        audit(None).save(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize("threat", [Linf(0.013), L2(0.06)], ids=str)
def test_the_score_is_that_of_the_saved_png_files(tmp_path, threat):
    model, images, labels = linear(shape=(3, 6, 5))
    images = (images * 255).round() / 255
    result = squall.audit(model, images, labels, threat=threat, png=True, out=tmp_path)
    saved = open_data(tmp_path / "adversarial" / "labels.csv")
    assert torch.equal(saved.load(range(40)), result.adversarial)
    assert squall.score(model, saved).value == result.robust.value < 0.8
    assert inside(result.adversarial, images, threat)


def test_sweeps_vary_one_setting_and_restore_the_model(tmp_path, digit_net, some_digits):
    model, images, labels = linear()
    radii = squall.sweep(model, images, labels, over="eps", values=[0.04, 0, 0.02], threat=THREAT, out=tmp_path)
    first, middle, last = (result.robust.value for result in radii.results.values())
    assert 1 == first > middle > last
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [float(row["robust"]) for row in rows] == pytest.approx([first, middle, last])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    weak = squall.attacks.PGD(step_size=0.001)
    steps = squall.sweep(model, images, labels, over="steps", values=[1, 60], threat=THREAT, attack=weak).results
    assert steps[1].robust.value > steps[60].robust.value == middle

    defended = squall.Ensemble(torch.nn.Sequential(squall.Barrage(3), digit_net), 1).eval()
    options = {"threat": Linf(0), "effort": "quick", "attack": squall.attacks.FGSM(), "check": False, "repair": False}
    depths = squall.sweep(defended, *some_digits, over="k", values=[0, 6], **options).results
    widths = squall.sweep(defended, *some_digits, over="members", values=[1, 5], **options).results
    assert depths[0].clean.value > depths[6].clean.value + 0.1
    assert widths[5].clean.value > widths[1].clean.value + 0.05
    assert (defended.members, defended.model[0].k) == (1, 3)


def test_gradient_statistics_match_a_known_mix_of_signal_and_noise(tmp_path):
    def answer(x):
        margin = ((x - x.detach()) * (1 + 2 * torch.randn_like(x))).sum((1, 2, 3))
        return torch.stack([torch.zeros_like(margin), margin], 1)

    found = squall.gradient_statistics(
        Wrapped(answer), torch.rand(8, 1, 20, 20), [0] * 8, threat=THREAT, steps=5, draws=4
    )
    assert (found.norms.shape, found.cosines.shape) == ((8, 5), (8, 4))
    assert found.summary()["norm"]["mean"] == pytest.approx(0.5 * (400 * 2) ** 0.5, rel=0.03)
    assert found.summary()["cosine"]["mean"] == pytest.approx(0.5, abs=0.03)
    found.save(tmp_path)
    assert len((tmp_path / "by_step.csv").read_text().splitlines()) == 10


def test_a_comparison_pairs_images_and_refuses_others(tmp_path):
    model, images, labels = linear(count=100)
    results = {
        f"<b>{eps}": squall.audit(
            model, images, labels, threat=Linf(0.02), attack=squall.attacks.PGD(1, step_size=2 * eps)
        )
        for eps in (0.02, 0.01)
    }
    comparison = squall.compare(results)
    (gap,) = comparison.differences
    assert (gap.first, gap.second, gap.clean.value) == ("<b>0.01", "<b>0.02", 0)
    assert (
        0
        < gap.robust.low
        < gap.robust.value
        == pytest.approx(results[gap.first].robust.value - results[gap.second].robust.value)
    )
    comparison.save(tmp_path)
    assert "<b>0.01" not in (tmp_path / "report.html").read_text()
    with pytest.raises(squall.InputError, match="different images"):
        squall.compare(results | {"other": squall.audit(model, images.flip(0), labels.flip(0), threat=THREAT)})
