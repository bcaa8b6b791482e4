import csv
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from toys import linear

import squall
from squall.attacks import ATTACKS
from squall.experiments import demo

CLASSES = ["<script>alert(1)", "=1+1"]
MODEL = f"""
import torch
from safetensors.torch import load_file

class Net(torch.nn.Sequential):
    classes = {CLASSES}

    def forward(self, x):
        return super().forward(x + 0.01 * torch.randn_like(x))

def load():
    net = Net(torch.nn.Flatten(), torch.nn.Linear(192, 2))
    net.load_state_dict(load_file("net.safetensors"))
    return net.eval()
"""
ABSTAINING = """
class Unsure(torch.nn.Module):
    classes = [*Net.classes, "unsure"]

    def __init__(self):
        super().__init__()
        self.net = load()

    def forward(self, x):
        logits = self.net(x)
        return torch.cat([logits, logits.mean(1, keepdim=True) + 0.3], 1)
"""
AUDIT = ("audit", "net.py:load", "data", "--eps", "2/255", "--effort", "quick")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODEL)
    model, images, labels = linear(shape=(3, 8, 8), count=24)
    save_file(model.state_dict(), "net.safetensors")
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := tmp_path / "data" / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(folder / f"{row}.png")


def test_an_audit_prints_its_verdict_and_keeps_names_as_text(squall_command, tmp_path):
    status, out, _ = squall_command(*AUDIT, "--out", "run")
    result = squall.Result.load("run")
    assert status == 0
    assert f"to {result.robust.value:.1%}" in out
    assert "Plain PGD would claim" in out
    page = (tmp_path / "run" / "report.html").read_text()
    assert "<script>" not in page
    assert "<td>&lt;script&gt;alert(1)</td>" in page
    rows = list(csv.DictReader((tmp_path / "run" / "per_image.csv").read_text().splitlines()))
    assert {row["class"] for row in rows} == {CLASSES[0], "'=1+1"}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())

    again = shlex.split(result.about["command"].replace("--out run", "--out again"))[1:]
    assert json.loads(squall_command(*again, "--json")[1])["robust"] == result.to_json()["robust"]


@pytest.mark.parametrize(("floor", "expected"), [("0.05", 0), ("0.99", 1), ("40", 2)])
def test_the_gate(squall_command, floor, expected):
    assert squall_command(*AUDIT, "--out", "run", "--fail-under", floor)[0] == expected


def test_the_gate_fails_a_result_that_is_not_trusted(squall_command):
    status, _, err = squall_command(
        *AUDIT, "--out", "run", "--fail-under", "0", "--attack", "pgd:steps=1,step_size=1e-5"
    )
    assert (status, "not trusted" in err) == (1, True)


@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack_is_reachable(squall_command, name):
    attack = name + {"fgsm": "", "cw": ":steps=60,rounds=4"}.get(name, ":steps=40")
    words = ("--norm", "l2", "--eps", "0.5", "--attack", attack, "--source", "net.py:load", "--limit", 8, "--json")
    status, out, _ = squall_command(*AUDIT, "--out", "run", *words)
    summary = json.loads(out)
    assert status == 0
    assert summary["settings"]["attacks"][0].lower().startswith(name)
    assert summary["robust"]["value"] < summary["clean"]["value"] - 0.1


def test_defences_can_be_added_swept_compared_and_diagnosed(squall_command, tmp_path):
    assert squall_command(*AUDIT, "--out", "plain")[0] == 0
    assert squall_command(*AUDIT, "--out", "bart", "--barrage", 1, "--ensemble", 2, "--gradient", "identity")[0] == 0
    assert squall.Result.load("bart").clean.value < squall.Result.load("plain").clean.value
    status, out, _ = squall_command("compare", "plain", "bart", "--out", "both")
    assert (status, "plain" in out, "bart" in out) == (0, True, True)
    assert 'href="./../plain/report.html"' in (tmp_path / "both" / "report.html").read_text()

    status, out, _ = squall_command("sweep", *AUDIT[1:], "--over", "eps", "--values", "1/255,4/255", "--out", "sweep")
    assert (status, "L∞ 4/255" in out) == (0, True)
    status, out, _ = squall_command("gradients", *AUDIT[1:5], "--steps", 3, "--draws", 2, "--out", "gradients")
    assert (status, "cosine" in out) == (0, True)


def test_candidates_and_an_output_that_rejects(squall_command, tmp_path):
    assert squall_command(*AUDIT, "--out", "strong")[0] == 0
    weak = ("--attack", "pgd:steps=1,step_size=1e-5", "--no-checks", "--json")
    alone = json.loads(squall_command(*AUDIT, "--out", "weak", *weak)[1])
    helped = json.loads(
        squall_command(*AUDIT, "--out", "helped", *weak, "--candidates", "strong/adversarial.safetensors")[1]
    )
    assert helped["robust"]["value"] == pytest.approx(squall.Result.load("strong").robust.value, abs=0.03)
    assert helped["robust"]["value"] < alone["robust"]["value"] - 0.1
    assert {check["status"] for check in alone["checks"]} == {"skipped"}

    (tmp_path / "unsure.py").write_text(MODEL + ABSTAINING)
    status, out, _ = squall_command("audit", "unsure.py:Unsure", *AUDIT[2:], "--reject", "unsure", "--out", "unsure")
    assert (status, "Wrong but accepted" in out) == (0, True)
    assert squall.Result.load("unsure").rejected.value > 0
    status, _, err = squall_command(*AUDIT, "--reject", "maybe", "--out", "maybe")
    assert (status, "'maybe' is neither" in err) == (2, True)


def test_a_radius_may_be_a_decimal_over_255(squall_command):
    summary = json.loads(squall_command(*AUDIT, "--eps", "0.5/255", "--out", "run", "--json")[1])
    assert summary["threat"]["eps"] == 0.5 / 255


def test_a_report_holds_no_absolute_path(squall_command, tmp_path, monkeypatch):
    rows = [f"{file},{CLASSES.index(file.parent.name)}" for file in sorted((tmp_path / "data").glob("*/*.png"))]
    (tmp_path / "listed.csv").write_text("\n".join(["file,label", *rows]))
    (tmp_path / "net.py").write_text(MODEL.replace('"net.safetensors"', repr(str(tmp_path / "net.safetensors"))))
    monkeypatch.chdir(tmp_path / "data")
    words = (f"{tmp_path}/net.py:load", tmp_path / "listed.csv", *AUDIT[3:], "--out", tmp_path / "run")
    assert squall_command("audit", *words)[0] == 0
    for name in ("report.html", "result.json", "per_image.csv", "settings.json"):
        assert tmp_path.name not in (tmp_path / "run" / name).read_text("utf-8")
    assert "net.py:load" in (tmp_path / "run" / "report.html").read_text("utf-8")


def test_a_pipe_that_cannot_encode_the_output_still_passes_the_gate():
    command = [sys.executable, "-m", "squall", *AUDIT, "--out", "run", "--fail-under", "0.05"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, check=False)
    assert (done.returncode, b"accuracy goes from" in done.stdout) == (0, True)


def test_a_name_that_is_not_utf_8_does_not_fail_the_save(squall_command, tmp_path):
    next((tmp_path / "data" / "=1+1").iterdir()).rename(os.fsdecode(b"data/=1+1/caf\xe9.png"))
    (tmp_path / "data").rename(folder := os.fsdecode(b"donn\xe9es"))
    assert squall_command(*AUDIT[:2], folder, *AUDIT[3:], "--out", "run")[0] == 0
    assert squall.Result.load("run").settings["images"] == 24


def test_predict_preview_and_surrogates(squall_command, tmp_path):
    files = sorted((tmp_path / "data" / "=1+1").iterdir())[:3]
    status, out, _ = squall_command("predict", "net.py:load", *files, "--seed", 0)
    assert status == 0
    assert [line.split("\t")[:2] for line in out.splitlines()] == [[str(file), "=1+1"] for file in files]
    assert squall_command("preview", files[0], "--out", "sheet.png")[0] == 0
    assert Image.open("sheet.png").width > 500
    assert squall_command("preview", files[0], "--out", files[0])[0] == 2
    assert squall_command("surrogates", "data", "--steps", 1, "--out", "nets")[0] == 0
    learned = ("--barrage", 1, "--gradient", "nets", "--no-repair", "--attack", "fgsm")
    assert squall_command(*AUDIT, "--out", "run", *learned)[0] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--eps", "8"), "did you mean 8/255"),
        (("--eps", "lots"), "is not a number"),
        (("--norm", "l1"), "choose from linf, l2"),
        (("--limit", "0"), "limit=0"),
        (("--attack", "deepfool"), "choose from gust"),
        (("--attack", "pgd:iterations=3"), "choose from steps"),
        (("--attack", "transfer"), "--source"),
        (("--size", "16"), "fails on images of shape"),
        (("--device", "cuda:9"), "no device"),
        (("--targeted",), "`target` column"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_folder(squall_command, tmp_path, words, message):
    status, _, err = squall_command(*AUDIT, "--out", "run", *words)
    assert (status, len(err.splitlines())) == (2, 1)
    assert message in err
    assert not (tmp_path / "run").exists()


def test_help_does_not_load_pytorch():
    code = "import sys, squall.cli\ntry: squall.cli.main(['--help'])\nfinally: print('torch' in sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert ("audit" in out, out.split()[-1]) == (True, "False")


def test_two_processes_share_an_audit_and_count_each_image_once(squall_command):
    words = (*AUDIT, "--batch-size", "5", "--device", "cpu")
    launcher = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    subprocess.run([*launcher, "-m", "squall", *words, "--out", "shared"], check=True, capture_output=True, timeout=200)
    squall_command(*words, "--out", "alone")
    shared, alone = squall.Result.load("shared"), squall.Result.load("alone")
    assert (len(shared.adversarial), shared.robust) == (24, alone.robust)
    assert torch.equal(shared.adversarial, alone.adversarial)
    assert shared.checks == alone.checks

    sweep = ("sweep", *AUDIT[1:], "--over", "eps", "--values", "1/255,2/255", "--device", "cpu", "--out", "sweep")
    subprocess.run([*launcher, "-m", "squall", *sweep], check=True, capture_output=True, timeout=200)
    assert len(Path("sweep/table.csv").read_text().splitlines()) == 3


def test_the_demo_shows_that_adversarial_training_helps(tmp_path, monkeypatch):
    some = {"train": demo.digits("train"), "test": [part[:64] for part in demo.digits("test")]}
    monkeypatch.setattr(demo, "digits", some.get)
    results = demo.run_demo(tmp_path / "demo", lambda done, total: None, epochs=4).results
    assert min(results["cni"].robust.value, results["adversarial"].robust.value) > results["plain"].robust.value + 0.15
    assert [results[name].random for name in demo.MODELS] == [False, False, True]
    assert 'href="./cni/audit/report.html"' in (tmp_path / "demo" / "report.html").read_text()


def test_a_fault_that_is_not_the_users_keeps_its_traceback(squall_command, monkeypatch):
    monkeypatch.setattr("squall.evaluation.audit.conclude", lambda *_: int("fault"))
    with pytest.raises(ValueError, match="fault"):
        squall_command(*AUDIT, "--out", "run")


def test_a_refusal_shows_its_traceback_when_asked(squall_command):
    assert squall_command(*AUDIT, "--out", "run", "--norm", "l7")[0] == 2
    with pytest.raises(squall.InputError, match="l7"):
        squall_command("--traceback", *AUDIT, "--out", "run", "--norm", "l7")
