"""Kill an audit and a training run at random moments, and stop their writes once. Each must resume to the same result.

python benchmarks/faults.py CIFAR10
"""

import argparse
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import publish

SUBJECT = f"{Path(__file__).with_name('subjects.py')}:activation"


def start(words: list[str], out: Path, largest_file: int = resource.RLIM_INFINITY) -> subprocess.Popen:
    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    command = [sys.executable, "-m", "squall", *words, "--out", str(out)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, preexec_fn=limit)


def newest(folder: Path) -> float:
    """When a file last came or went."""
    return max((path.stat().st_mtime for path in (folder, folder / "unfinished") if path.exists()), default=0)


def torment(words: list[str], kept: list[str], kills: int, folder: Path) -> dict:
    whole, broken = folder / "whole", folder / "broken"
    start(words, whole).communicate()
    cramped = start(words, broken, largest_file=20_000)
    refusal = cramped.communicate()[1].decode()
    landed = 0
    for _ in range(kills):
        before, process = newest(broken), start(words, broken)
        # Start-up takes longer than a batch, so wait for a write. The kill then falls in a save or in the next batch.
        while newest(broken) == before and process.poll() is None:
            time.sleep(0.001)
        time.sleep(random.choice([0.01, 0.3]) * random.random())
        process.kill()
        landed += process.wait() == -signal.SIGKILL
    start(words, broken).communicate()
    return {
        "command": words[0],
        "failed write is one message": cramped.returncode == 2 and len(refusal.splitlines()) == 1,
        "kills": landed,
        "identical": all((whole / name).read_bytes() == (broken / name).read_bytes() for name in kept),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--kills", type=int, default=20)
    given = parser.parse_args()
    random.seed(0)
    audit = f"audit {SUBJECT} {given.data} --eps 8/255 --limit 200 --batch-size 4 --effort quick"
    train = f"train iaat-wrn34-10 --data {given.data} --limit 128 --epochs 50 --set net=resnet8 --set noise=weights"
    jobs = {
        audit: ["adversarial.safetensors", "outcomes.safetensors", "per_image.csv"],
        f"{train} --set width=8 --set steps=2 --set batch_size=64": ["model.safetensors"],
    }
    rows = []
    for command, kept in jobs.items():
        with tempfile.TemporaryDirectory() as folder:
            rows.append(torment(command.split(), kept, given.kills, Path(folder)))
    publish("faults", rows)
