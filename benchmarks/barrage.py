"""The barrage against its scikit-image reference: speed, peak memory and agreement.

    python benchmarks/barrage.py REFERENCE.py PHOTO_FOLDER [--device cuda]

The reference module has `TRANSFORMS` (name to group, draw and apply), `run` and `barrage`, for 224-pixel images.
Both sides use one core unless a row says two. Times are milliseconds an image, and include drawing the parameters.
"""

import argparse
import multiprocessing
import resource
import runpy
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from harness import RESULTS, publish, timed
from threadpoolctl import threadpool_limits
from torch import Tensor

from squall import Barrage, transforms

BATCH = 64
SIDE = 224
SMALL_SIDE = 32
COMPARED_PHOTOS = 8
ADDED_NOISE = 0.05

Row = dict[str, Any]
Defence = Callable[[Tensor], Tensor]


def read_photos(folder: Path, side: int) -> np.ndarray:
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in (".jpg", ".jpeg", ".png"))[:BATCH]
    if len(files) < BATCH:
        sys.exit(f"{folder} holds {len(files)} photos; the benchmark needs {BATCH}")
    return np.stack([np.asarray(PIL.Image.open(file).convert("RGB").resize((side, side))) for file in files]) / 255


def as_batch(photos: np.ndarray, device: str) -> Tensor:
    return torch.from_numpy(photos).permute(0, 3, 1, 2).float().contiguous().to(device)


def draw_and_apply(transform: transforms.Transform, images: Tensor) -> Tensor:
    return transform.apply(images, transform.draw(len(images), images.shape[-2:]))


def time_passes(defence: Defence, images: Tensor, batch: int, calls: int) -> Row:
    """The forward pass alone; then, on the same draws, the forward pass that keeps a graph, and the backward pass."""
    seconds = np.zeros(3)
    for call in range(calls):
        inputs = images[(torch.arange(batch) + call * batch) % len(images)]
        torch.manual_seed(call)
        seconds[0] += timed(partial(defence, inputs))[1]
        torch.manual_seed(call)
        outputs, forward = timed(partial(defence, inputs.requires_grad_()))
        seconds[1:] += forward, timed(partial(torch.autograd.grad, outputs, inputs, inputs))[1]
        del outputs
    forward, with_graph, backward = (seconds * 1000 / (calls * batch)).tolist()
    return {"forward": forward, "with graph": with_graph, "backward": backward, "backward/forward": backward / forward}


def time_reference(run: Callable[..., np.ndarray], photos: np.ndarray) -> float:
    rng = np.random.default_rng(0)
    return sum(timed(partial(run, photo, rng=rng))[1] for photo in photos) * 1000 / len(photos)


def speed_row(name: str, defence: Defence, images: Tensor, batch: int, calls: int, reference: float | None) -> Row:
    row = {"what": name, "pixels": images.shape[-1], "batch": batch, **time_passes(defence, images, batch, calls)}
    row["images/s"] = round(1000 / row["forward"])
    return row if reference is None else row | {"reference": reference, "speed-up": reference / row["forward"]}


def transform_speeds(reference: Row, photos: np.ndarray, large: Tensor, small: Tensor) -> list[Row]:
    rows = []
    for name in transforms.names():
        defence = partial(draw_and_apply, transforms.get(name))
        baseline = time_reference(partial(reference["run"], name), photos)
        time_passes(defence, large, 2, 2)
        rows += [speed_row(name, defence, large, batch, calls, baseline) for batch, calls in ((1, 24), (BATCH, 1))]
        rows += [speed_row(name, defence, small, batch, calls, None) for batch, calls in ((1, 32), (BATCH, 4))]
    return rows


def barrage_speeds(reference: Row, photos: np.ndarray, large: Tensor, small: Tensor) -> list[Row]:
    """The cost of a draw varies a great deal, so both sides average over several hundred images."""
    barrage, name = Barrage(k=5), "Barrage(k=5)"
    baseline = time_reference(partial(reference["barrage"], k=5), np.tile(photos, (8, 1, 1, 1)))
    time_passes(barrage, large, BATCH, 1)
    large_runs = [(1, 256), (BATCH, 8), *([] if large.is_cpu else [(1024, 2)])]
    rows = [speed_row(name, barrage, large, batch, calls, baseline) for batch, calls in large_runs]
    if large.is_cpu:
        with threadpool_limits(2, "openmp"):
            rows.append(speed_row(f"{name}, two cores", barrage, large, BATCH, 8, baseline))
    return rows + [speed_row(name, barrage, small, batch, 24, None) for batch in (1, 16, BATCH, 128)]


def peak_memory(folder: Path, device: str) -> Row:
    """Run in a process of its own. On a CPU the figure is that whole process's, Python and PyTorch included."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images = as_batch(read_photos(folder, SIDE), device).requires_grad_()
    for _ in range(2):
        Barrage(k=10)(images).square().sum().backward()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = resident if images.is_cpu else torch.cuda.max_memory_allocated()
    return {"what": "Barrage(k=10), forward and backward", "pixels": SIDE, "batch": BATCH, "peak GB": peak / 1e9}


def agreement(reference: Row, photos: np.ndarray, device: str) -> list[Row]:
    """Mean absolute errors in grey levels, for the reference's own draws, and their share of the change it makes."""
    rng = np.random.default_rng(0)
    noisy = (photos + rng.normal(0, ADDED_NOISE, photos.shape)).clip(0, 1)
    rows = []
    for name, (_, draw, apply) in reference["TRANSFORMS"].items():
        if name == "noise":  # It agrees in distribution only, which the tests check.
            continue
        row: Row = {"transform": name}
        for label, inputs in (("clean", photos), ("noisy", noisy)):
            draws = [draw(rng) for _ in inputs]
            expected = np.stack([apply(photo, rng, **params) for photo, params in zip(inputs, draws, strict=True)])
            expected = np.nan_to_num(expected).clip(0, 1)
            stacked = {key: torch.tensor(np.stack([params[key] for params in draws])) for key in draws[0]}
            found = transforms.get(name).apply(as_batch(inputs, device), stacked).permute(0, 2, 3, 1).cpu().numpy()
            errors = abs(found - expected).mean((1, 2, 3))
            row[f"{label} error"] = float(errors.mean() * 255)
            row[f"{label} worst photo"] = float(errors.max() * 255)
            row[f"{label} error/change"] = float(errors.mean() / abs(expected - inputs).mean())
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reference", type=Path, help="the Python file of the scikit-image transforms")
    parser.add_argument("photos", type=Path, help=f"a folder of at least {BATCH} photos")
    parser.add_argument("--device", default="cpu")
    parts = ["memory", "agreement", "speed", "transforms"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="skimage")
    reference = runpy.run_path(str(args.reference))
    photos = read_photos(args.photos, SIDE)
    large, small = as_batch(photos, args.device), as_batch(read_photos(args.photos, SMALL_SIDE), args.device)
    # Compile the kernels of both sides before any clock starts.
    reference["run"]("seam_carve", photos[0], np.random.default_rng(0))
    for name in transforms.names():
        time_passes(partial(draw_and_apply, transforms.get(name)), small, 8, 1)

    def report(part: str, measure: Callable[[], list[Row]]) -> None:
        if part in args.only:
            publish(f"barrage-{part}" + ("" if large.is_cpu else f"-{large.device.type}"), measure(), args.out)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        report("memory", lambda: [pool.submit(peak_memory, args.photos, args.device).result()])
    with threadpool_limits(1):
        report("agreement", lambda: agreement(reference, photos[:COMPARED_PHOTOS], args.device))
        report("speed", lambda: barrage_speeds(reference, photos, large, small))
        report("transforms", lambda: transform_speeds(reference, photos, large, small))


if __name__ == "__main__":
    main()
