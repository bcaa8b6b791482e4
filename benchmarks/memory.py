"""The peak memory of an audit: of a long purifier, and of very many images. Each runs in a process of its own.

python benchmarks/memory.py CIFAR10
"""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import peers
import subjects
import torch
from harness import publish
from torch import Tensor, nn

import squall
from squall.runtime.recompute import bytes_an_image


class Purifier(nn.Module):
    """A hundred small, noisy steps. A pass keeps 80 MB an image, so that 64 images at once would take 5 GB."""

    def __init__(self) -> None:
        super().__init__()
        self.step, self.net = nn.Sequential(nn.Conv2d(3, 192, 1), nn.ReLU(), nn.Conv2d(192, 3, 1)), subjects.robust()
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        for _ in range(100):
            images = images + 1e-3 * (self.step(images) + torch.randn_like(images))
        return self.net(images)


class Noisy(nn.Linear):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.flatten(1) + 0.1 * torch.randn_like(images.flatten(1)))


def measure(name: str, count: int, data: str) -> dict:
    with squall.seeded(0):
        if name == "purifier":
            model, (images, labels) = Purifier(), peers.sample(data, count, "cpu")
        else:
            model, images = Noisy(4, 2).eval(), torch.rand(count, 1, 2, 2)
            labels = model(images).argmax(1)
    with tempfile.TemporaryDirectory() as folder:
        result = squall.audit(
            model,
            images,
            labels,
            threat=squall.Linf(8 / 255),
            effort="quick" if name == "purifier" else "standard",
            out=folder,
        )
    row = {"model": name, "images": count, "batch": result.settings["batch_size"], "trusted": result.trusted}
    row["peak MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
    return row | {"kept MB an image": bytes_an_image(model, images[:1], 0) / 1e6}


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = [
            pool.submit(measure, *job, sys.argv[1])
            for job in (("linear", 20_000), ("linear", 200_000), ("purifier", 64))
        ]
        publish("memory", [job.result() for job in jobs])
