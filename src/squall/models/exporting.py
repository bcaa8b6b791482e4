"""Writing a model as a file that runs without Squall, with its randomness alive."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from squall.core.errors import InputError
from squall.defenses.barrage import barrages_in
from squall.models.attributes import as_classifier
from squall.models.exported import NOTES
from squall.runtime import files
from squall.runtime.calling import Model, attempt, user_model
from squall.runtime.outputs import as_logits
from squall.runtime.seeding import generators, get_state, hashable, seeded

# The batch sizes at which a file must work. The graph is traced at another.
TRACED, CHECKED = 2, (1, 5)
# The draws that compare a random model with its file. They put a variance within about a fifth.
DRAWS = 128
# The standard errors by which the mean logits may differ, as a root mean square; and the factor for their variance.
MOST_ERRORS, MOST_RATIO = 4, 2
# Another runtime sums in another order. This share of the largest logit covers that.
ROUNDING = 1e-3


class Deployed(nn.Module):
    """`model`, from images to a plain tensor of logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, images: Tensor) -> Tensor:
        return as_logits(self.model(images), self.model, images)


def export(model: nn.Module, path: str | Path, shape: Sequence[int] | None = None) -> str:
    """Write `model` as a `.pt2` file of torch.export, or as `.onnx`. Returns what the check of that file found.

    The file takes `images` in [0, 1], in batches of any size, and draws afresh on every call. It is written only if
    it answers as the model does. A file that is already there is refused.

    Args:
        shape: `(C, H, W)` of an image. By default that which the model was trained at, or carries as `resize`.
    """
    path = Path(path).expanduser()
    if path.suffix not in WRITERS:
        raise InputError(f"{path} has no ending that Squall exports to; name it FILE.pt2 or FILE.onnx")
    if path.exists():
        raise InputError(f"{path} exists; remove it, or choose another name")
    if isinstance(model, nn.Module) and any(barrage.k for barrage in barrages_in(model)):
        raise InputError(
            "a barrage picks its transforms in Python, so no graph can hold it; ship it with Squall, as a run's folder "
            "for squall.load, or export the network alone and put squall.Barrage in front of it"
        )
    classifier = as_classifier(model)
    with seeded(0, "export"):
        images = example_images(model, shape)
        with user_model(model, images[:TRACED]) as user, files.replacing(path) as place:
            if draws_outside_torch(user, images):
                raise InputError(
                    "the model draws from NumPy or `random`, and a file would repeat one draw; draw from torch"
                )
            notes = {"classes": classifier.classes, "resize": classifier.resize and asdict(classifier.resize)}
            traced = images[:TRACED].to(user.device, user.dtype)
            with quiet():
                written = attempt(lambda: WRITERS[path.suffix](Deployed(model), traced, place, json.dumps(notes)))
            if isinstance(written, Exception):
                if isinstance(written, InputError | OSError):
                    raise written
                cause = " ".join(str(written.__cause__ or written).split())
                raise InputError(f"the model cannot be exported ({cause:.200}); ship it as Python code") from written
            return check(user, lambda batch: written(batch.to(user.dtype)).float(), images, user.random)


def example_images(model: nn.Module, shape: Sequence[int] | None) -> Tensor:
    resize = as_classifier(model).resize
    if shape is None and resize is None:
        raise InputError("the model does not say what size of image it takes; give --size, or shape=(C, H, W)")
    shapes = (
        [shape]
        if shape or not resize
        else [(c, *resize.size) for c in ([resize.channels] if resize.channels else (3, 1))]
    )
    batches = [torch.rand(max(CHECKED), *each) for each in shapes if each]

    def works(images: Tensor) -> bool:
        with user_model(model, images[:TRACED], probe_randomness=False):
            return True

    return next((images for images in batches[:-1] if attempt(partial(works, images)) is True), batches[-1])


@torch.no_grad()
def draws_outside_torch(model: Model, images: Tensor) -> bool:
    def states() -> object:
        return [
            hashable(get_state(generator)) for generator in generators() if not isinstance(generator, torch.Generator)
        ]

    before = states()
    model(images)
    return states() != before


@contextmanager
def quiet() -> Iterator[None]:
    """The exporters log each step, and each optional library that they do not find."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def trace(model: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    program = torch.export.export(model, (images,), dynamic_shapes={"images": {0: torch.export.Dim("batch")}})
    return move_to_device_pass(program, "cpu")


def write_pt2(model: nn.Module, images: Tensor, path: Path, notes: str) -> Model:
    torch.export.save(trace(model, images), path, extra_files={NOTES: notes})
    return torch.export.load(path).module()


def write_onnx(model: nn.Module, images: Tensor, path: Path, notes: str) -> Model:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError("ONNX needs the `onnx` extra; run pip install '.[onnx]'") from None

    names: Any = {"input_names": ["images"], "output_names": ["logits"], "dynamic_shapes": {"images": {0: "batch"}}}
    program: Any = torch.onnx.export(trace(model, images), verbose=False, **names)
    program.model.metadata_props[NOTES] = notes
    path.write_bytes(program.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, {"images": batch.numpy()})[0])


WRITERS: dict[str, Callable[[nn.Module, Tensor, Path, str], Model]] = {".pt2": write_pt2, ".onnx": write_onnx}


@torch.no_grad()
def check(model: Model, file: Model, images: Tensor, is_random: bool) -> str:
    """The two draw from different generators, so a random model is compared by its logits' mean and variance."""
    for size in CHECKED:
        found = attempt(partial(file, images[:size]))
        if isinstance(found, Exception) or found.shape != model(images[:size]).shape:
            raise InputError(
                f"the exported model fails on a batch of {size}, so it was not written; ship it as Python code"
            )
    # A faithful file fails the first try about once in a thousand, and the second almost never.
    for draws in (DRAWS, 4 * DRAWS) if is_random else (2,):
        ours, theirs = (torch.stack([call(images) for _ in range(draws)]).double() for call in (model, file))
        floor = (ROUNDING * ours.abs().max()) ** 2 + 1e-30
        errors = (ours.mean(0) - theirs.mean(0)).square() / ((ours.var(0) + theirs.var(0)) / draws + floor)
        ratio = float((theirs.var(0).mean() + floor / 100) / (ours.var(0).mean() + floor / 100))
        if errors.mean().sqrt() <= (MOST_ERRORS if is_random else 1) and 1 / MOST_RATIO <= ratio <= MOST_RATIO:
            if not is_random:
                return "The file gives the model's logits."
            return (
                f"Over {draws} draws the file's logits have the model's mean, and {ratio**0.5:.2f} times its deviation."
            )
    fault = "answers otherwise than" if 1 / MOST_RATIO <= ratio <= MOST_RATIO else "varies otherwise than"
    raise InputError(f"the exported model {fault} the model, so it was not written; ship it as Python code")
