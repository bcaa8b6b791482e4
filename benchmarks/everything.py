"""The time of each command and public function on a small and a large input, and each command's peak memory.

python benchmarks/everything.py CIFAR10 PHOTOS/labels.csv
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import subjects
import torch
from harness import publish, timed

import squall
from squall.data import open_data
from squall.nets.registry import build

SUBJECTS = Path(__file__).with_name("subjects.py").absolute()


def commands(cifar: Path, photos: Path) -> list[tuple[str, str, str]]:
    files = [str(path) for path in sorted(photos.parent.glob("*.jpg"))]
    audit, noisy = f"audit {SUBJECTS}:robust {cifar} --eps 8/255", f"{SUBJECTS}:activation {cifar}"
    bart = f"audit timm:resnet50.tv_in1k {photos} --barrage 5 --eps 8/255"
    train = f"train cni-w-resnet20 --data {cifar} --epochs 1"
    return [
        ("--help", "", "--help"),
        ("demo", "", "demo"),
        ("audit", "16 images", f"{audit} --limit 16 --out a16"),
        ("audit", "1,000 images", f"{audit} --limit 1000 --out a1000"),
        ("audit", "10,000 images", f"{audit} --out a10000"),
        ("audit", "ResNet-50, barrage, 8 photos", f"{bart} --limit 8 --out bart"),
        ("compare", "2 x 500 images", "compare runs/demo/cni/audit runs/demo/plain/audit --out small"),
        ("compare", "2 x 10,000 images", "compare first=a10000 second=a10000 --out large"),
        ("train", "CNI-W ResNet-20, 256 images", f"{train} --limit 256 --out t1"),
        ("train", "CNI-W ResNet-20, 4,096 images", f"{train} --limit 4096 --out t2"),
        ("predict", "ResNet-18, 1 photo", f"predict timm:resnet18.a1_in1k {files[0]}"),
        ("predict", "ResNet-18, 200 photos", f"predict timm:resnet18.a1_in1k {' '.join(files[:200])}"),
        ("export", "CNI-W ResNet-20, .pt2", "export t1 --out t1.pt2"),
        ("export", "CNI-W ResNet-20, ONNX", "export t1 --out t1.onnx"),
        ("preview", "32 pixels", f"preview {files[0]} --size 32 --out small.png"),
        ("preview", "1,024 pixels", f"preview {files[0]} --size 1024 --out large.png"),
        ("sweep", "3 radii, 16 images", f"sweep {noisy} --over eps --values 0.01,0.02,0.03 --limit 16 --out s1"),
        ("sweep", "3 radii, 256 images", f"sweep {noisy} --over eps --values 0.01,0.02,0.03 --limit 256 --out s2"),
        ("gradients", "40 x 40 passes, 4 images", f"gradients {noisy} --eps 8/255 --limit 4 --out g1"),
        ("gradients", "40 x 40 passes, 32 images", f"gradients {noisy} --eps 8/255 --limit 32 --out g2"),
        ("surrogates", "25 networks, 2 steps", f"surrogates {cifar} --steps 2 --out nets"),
        ("surrogates", "25 networks, 10 steps", f"surrogates {cifar} --steps 10 --out better"),
        ("reproduce", "the listing", "reproduce"),
        ("reproduce", "cni-placement, smoke", f"reproduce cni-placement --data {cifar} --scale smoke --out r1"),
    ]


def run(words: str, folder: str) -> float:
    """Peak resident memory in MB."""
    process = subprocess.Popen([sys.executable, "-m", "squall", *words.split()], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"squall {words} failed")
    return usage.ru_maxrss / 1024


def functions(cifar: Path, folder: str) -> list[tuple[str, str, object]]:
    data, noisy, plain = open_data(cifar), subjects.activation(), subjects.plain()
    images, labels, threat = data.load(range(4096)), data.labels[:4096], squall.Linf(8 / 255)
    small, wide = build("resnet20", classes=10), build("wrn-34-10", classes=10)
    calls = [
        ("open_data", "10,000 images", lambda: open_data(cifar)),
        ("open_data", "50,000 images", lambda: open_data(cifar, "train")),
        ("inject_noise", "ResNet-20", lambda: squall.inject_noise(small)),
        ("inject_noise", "WideResNet-34-10", lambda: squall.inject_noise(wide)),
        ("load", "CNI-W ResNet-20", lambda: squall.load(f"{folder}/t1")),
        ("Result.load", "16 images", lambda: squall.Result.load(f"{folder}/a16").to_json()),
        ("Result.load", "10,000 images", lambda: squall.Result.load(f"{folder}/a10000").to_json()),
        ("Result.save", "16 images", lambda: squall.Result.load(f"{folder}/a16").save(f"{folder}/b16")),
        ("Result.save", "10,000 images", lambda: squall.Result.load(f"{folder}/a10000").save(f"{folder}/b10000")),
    ]
    for count in (8, 512):
        x, y, size = images[:count], labels[:count], f"{count} images"
        calls += [
            ("audit", size, lambda x=x, y=y: squall.audit(noisy, x, y, threat=threat)),
            ("score", size, lambda x=x, y=y: squall.score(noisy, x, y)),
            ("PGD()", size, lambda x=x, y=y: squall.attacks.PGD()(noisy, x, y, threat)),
            ("Ensemble(13)", size, torch.no_grad()(lambda x=x: squall.Ensemble(noisy)(x))),
            ("Smoothing.certify, 100 draws", size, lambda x=x: squall.Smoothing(plain).certify(x, 100)),
        ]
    return sorted(calls, key=lambda call: call[0].lower())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=lambda path: Path(path).resolve())
    parser.add_argument("photos", type=lambda path: Path(path).resolve())
    given, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, size, words in commands(given.cifar, given.photos):
            peak, seconds = timed(lambda words=words: run(words, folder))
            rows.append({"what": f"squall {name}", "input": size, "seconds": seconds, "peak MB": peak})
            print(rows[-1], flush=True)
        rows += [
            {"what": name, "input": size, "seconds": timed(call)[1]}
            for name, size, call in functions(given.cifar, folder)
        ]
    publish("everything", rows)
