"""`audit`: from a model and its data to a result, a batch at a time."""

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from squall.attacks import Attack
from squall.core.threats import Threat, check_threat
from squall.core.validation import at_least, one_of
from squall.core.version import VERSION
from squall.data import Batches, ImageSet
from squall.evaluation import identity
from squall.evaluation.auditor import Auditor, task_of
from squall.evaluation.diagnosis import Diagnosis, diagnose, in_train_mode
from squall.evaluation.efforts import EFFORTS
from squall.evaluation.findings import find
from squall.evaluation.outcomes import Outcomes
from squall.evaluation.records import Records
from squall.evaluation.result import SUMMARY, WRITES, Result
from squall.runtime import files, memory
from squall.runtime.calling import checked, device_and_dtype, first_call, restoring
from squall.runtime.processes import ProcessGroup
from squall.runtime.seeding import seeded

UNFINISHED = "unfinished"


def audit(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    threat: Threat,
    effort: str = "standard",
    seed: int = 0,
    attack: Attack | Sequence[Attack] = (),
    targets: Any = None,
    source: nn.Module | None = None,
    repair: bool = True,
    png: bool = False,
    batch_size: int | None = None,
    out: str | Path | None = None,
    about: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
    group: ProcessGroup | None = None,
) -> Result:
    """Measure how often one call of `model` is right, on clean images and under the best attack found.

    images: `(N, C, H, W)` in [0, 1] with `labels` `(N,)`; or a data set or loader, which is streamed.
    effort: "quick", "standard" or "thorough".
    attack: run just these in place of the audit's own. The checks still say whether they failed.
    targets: a class to reach for each image, or True for those that the data lists.
    source: a second model to transfer attacks from.
    repair: look for a hidden gradient.
    png: round the adversarial images to 8 bits before scoring them, and save them as PNG files too.
    out: the folder to keep each finished batch in, and then the result. The same call into it again resumes.
    about: words for the report, under "model", "data" and "command".
    progress: called with the number of images that are done, and the number in all.
    team: the processes that share the batches; all must make this call, and see the same `out`.

    The model runs on its own device and comes back untouched. Every draw follows from `seed`.
    """
    attacks = list(attack) if isinstance(attack, Sequence) and not isinstance(attack, str) else [attack]
    check_arguments(threat, effort, seed, attacks, batch_size)
    group, folder = group or ProcessGroup(torch.device("cpu")), None if out is None else Path(out).expanduser()
    if group.size > 1 and folder is None:
        raise ValueError("processes that share an audit meet in its folder; give `out`")
    targeted, began = targets is not None and targets is not False, time.perf_counter()
    train_mode = isinstance(model, nn.Module) and in_train_mode(model)

    with restoring(model), seeded(seed, "data"):
        batches = Batches(images, labels, None if isinstance(targets, bool) else targets)
        example = next(batches.chunks(1)).images
        device, dtype = device_and_dtype(model, example)
        call, example = checked(model, dtype), example.to(device, copy=True)
        digest, size = identity.model_digest(model), batch_size or memory.batch_size(example)
        with seeded(seed, "probe"):
            classes = first_call(call, example).shape[1]
        count, data, aims = identity.survey(batches, size, classes, targeted)
        settings = {
            "model": digest + (" in train mode" if train_mode else ""),
            "data": data,
            "images": count,
            "shape": list(example.shape[1:]),
            "threat": {"norm": threat.norm, "eps": float(threat.eps)},
            "effort": effort,
            "seed": int(seed),
            "attacks": [identity.describe(attack) for attack in attacks],
            "targets": aims,
            "source": None if source is None else identity.model_digest(source),
            "repair": repair,
            "png": png,
            "batch_size": size,
        }
        micro_batches, budget = memory.MicroBatches(size), EFFORTS[effort]

        def first_look() -> Diagnosis:
            chunk = next(batches.chunks(size))
            passes = count * (sum(attack.passes for attack in attacks) or budget.steps)

            def look(rows: slice) -> Diagnosis:
                with seeded(seed, "diagnosis"):
                    task = task_of(model, chunk, rows, threat, targeted)
                    return diagnose(model, task, passes, repair=repair, exact=bool(attacks) or budget.portfolio)

            return micro_batches.next(look, 0, len(chunk.images))[0]

        if folder is None:
            records, diagnosis = Records() if labels is not None else Records.temporary(), first_look()
        else:
            records, logits = Records(folder / UNFINISHED), {device.type: identity.behaviour(call, example)}
            diagnosis = open_folder(folder, settings, logits, first_look, group)
            if (folder / SUMMARY).exists():
                return finished(folder, group)

        auditor = Auditor(
            model, example, threat, budget, seed, diagnosis, attacks, source, targeted, png, micro_batches
        )
        done, report = set(records.paths()), progress or (lambda done, count: None)
        report(min(len(done) * size, count), count)
        for chunk in batches.chunks(size, skip=lambda number: number in done or number % group.size != group.rank):
            records.put(chunk.number, auditor.record(chunk))
            report(min((chunk.number + 1) * size, count), count)

    group.wait()
    if folder is None or group.is_main:
        notes = provenance(images, device, classes) | {"model": type(model).__name__} | dict(about or {})
        result = conclude(records, settings, notes, diagnosis, train_mode, time.perf_counter() - began)
        if folder is None:
            result.device = images.device if isinstance(images, Tensor) else result.device
            return result
        result.save(folder)
    return finished(folder, group)


def check_arguments(threat: Threat, effort: str, seed: int, attacks: Sequence[Any], batch_size: int | None) -> None:
    check_threat(threat)
    one_of(EFFORTS, effort=effort)
    at_least(0, seed=seed)
    at_least(1, batch_size=1 if batch_size is None else batch_size)
    if isinstance(threat.eps, Tensor):
        raise ValueError("an audit has one radius for all images; give eps as a plain number")
    for attack in attacks:
        if not isinstance(attack, Attack):
            raise ValueError(f"attack={attack!r} is not an attack; give one such as squall.attacks.PGD(steps=40)")


def open_folder(
    folder: Path,
    settings: dict[str, Any],
    logits: dict[str, Any],
    first_look: Callable[[], Diagnosis],
    group: ProcessGroup,
) -> Diagnosis:
    """Claim `folder`, and return the diagnosis that it holds or now gets. `logits` are the model's, by device."""
    path = folder / "plan.json"
    if group.is_main:
        files.reserve(folder, settings, WRITES)
        if not path.exists():
            files.write_json(path, {"logits": logits, "diagnosis": first_look().to_json()})
    group.wait()
    plan = files.read_json(path)
    for device, now in logits.items():
        then = plan["logits"].get(device)
        if now and then and not np.allclose(now, then, rtol=0, atol=1e-3 * np.abs(then).max()):
            raise ValueError(f"{folder} holds an audit of a model that answers differently; choose another folder")
    return Diagnosis.from_json(plan["diagnosis"])


def finished(folder: Path, group: ProcessGroup) -> Result:
    group.wait()
    if group.is_main:
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
    return Result.load(folder)


def provenance(images: Any, device: torch.device, classes: int) -> dict[str, Any]:
    found = {"outputs": classes, "device": str(device), "squall": VERSION, "torch": str(torch.__version__)}
    if not isinstance(images, ImageSet):
        return found
    resize = asdict(images.resize) if images.resize else None
    return found | {"classes": images.classes, "mapping": images.mapping, "resize": resize, "names": images.names}


def conclude(
    records: Records,
    settings: dict[str, Any],
    about: dict[str, Any],
    diagnosis: Diagnosis,
    train_mode: bool,
    seconds: float,
) -> Result:
    parts = list(records.read())
    outcomes = Outcomes.joined(parts)
    if len(outcomes.labels) != settings["images"]:
        raise ValueError(
            f"{len(outcomes.labels)} of {settings['images']} images were audited; the data must be the same each time "
            "that it is read, and all processes must see one folder"
        )
    findings = find(diagnosis, outcomes, EFFORTS[settings["effort"]], classes=about["outputs"], train_mode=train_mode)
    extras = {name: torch.from_numpy(parts[0][name]) for name in ("example_rows", "example_images")}
    extras["progress"] = torch.from_numpy(np.concatenate([record["progress"] for record in parts]).sum(0))
    a_call = sum(float(record["seconds"].sum()) for record in parts) / settings["images"]
    about |= {"seconds": {"audit": seconds, "a_call": a_call}}
    return Result(settings, about, diagnosis, findings, outcomes, extras, records.images)
