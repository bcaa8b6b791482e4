"""`audit`: from a model and its data to a result."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from squall.attacks import Attack
from squall.attacks.repairs import REPAIRS
from squall.core.errors import InputError
from squall.core.goals import Goal, Targeted, WrongAccepted
from squall.core.threats import Threat, check_threat
from squall.core.validation import at_least, one_of
from squall.core.version import VERSION
from squall.data import Batches, ImageSet
from squall.evaluation import identity, sizing
from squall.evaluation.auditor import Auditor
from squall.evaluation.candidates import as_candidates, check_candidates
from squall.evaluation.checks import CHECKS
from squall.evaluation.conclusion import conclude
from squall.evaluation.diagnosis import PROBE_BATCH, in_train_mode
from squall.evaluation.efforts import EFFORTS
from squall.evaluation.folder import UNFINISHED, finished, open_folder, stored_diagnosis
from squall.evaluation.passes import Passes
from squall.evaluation.preparation import Preparation, probe_task
from squall.evaluation.records import Records
from squall.evaluation.result import Result
from squall.evaluation.scoring import allowed_classes
from squall.models.attributes import check_class_order, class_names, normalization, opened, training_images
from squall.reports.summary import without_folders
from squall.results.settings import Provenance, Settings
from squall.runtime import memory
from squall.runtime.calling import UserModel, user_model
from squall.runtime.identity import digest, raw, weights_digest
from squall.runtime.processes import ProcessGroup
from squall.runtime.progress import progress_bar
from squall.runtime.seeding import seeded

# Raised by any release that attacks or checks in another way, so that no folder mixes the two.
PROTOCOL = 2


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
    candidates: Any = None,
    reject: int | None = None,
    restrict: bool | Sequence[int] = False,
    repair: bool = True,
    check: bool = True,
    png: bool = False,
    batch_size: int | None = None,
    out: str | Path | None = None,
    about: Provenance | None = None,
    progress: Callable[[int, int], None] | None = None,
    group: ProcessGroup | None = None,
) -> Result:
    """Measure how often one call of `model` is right, on clean images and under the best attack found.

    The model runs on its own device and comes back untouched. Every draw follows from `seed`.

    Args:
        images: `(N, C, H, W)` in [0, 1] with `labels` `(N,)`; a data set or loader, which is streamed; or a path
            in any form that `open_data` reads.
        effort: "quick", "standard" or "thorough".
        attack: Report the figure of just these. It is trusted only if the audit's own attacks do no better.
        targets: A class to reach for each image, or True for those that the data lists.
        source: A second model to transfer attacks from.
        candidates: Your own adversarial image for each image, as a tensor or a file. They compete with the audit's.
        reject: The output that means that the model abstains. The attack then aims at a wrong class that is accepted.
        restrict: Only the classes that occur in the data can be the answer, in attack and scoring alike. Or list them.
        repair: Look for a hidden gradient, and for the classifier inside the defence.
        check: Run the checks. Without them a named attack is much faster, and no result is trusted.
        png: Round the adversarial images to 8 bits before scoring them, and save them as PNG files too.
        out: The folder to keep each finished batch in, and then the result. The same call into it again resumes.
        about: Words for the report, under "model", "data" and "command".
        progress: Called with the number of images that have been attacked, and the number in all. By default a
            terminal or a notebook shows a bar.
        group: The processes that share the batches. All must make this call, and see the same `out`.
    """
    attacks = list(attack) if isinstance(attack, Sequence) and not isinstance(attack, str) else [attack]
    check_arguments(threat, effort, seed, attacks, batch_size)
    group, folder = group or ProcessGroup(torch.device("cpu")), None if out is None else Path(out).expanduser()
    if group.size > 1 and folder is None:
        raise InputError("processes that share an audit meet in its folder; give `out`")
    targeted, began = targets is not None and targets is not False, time.perf_counter()
    train_mode = isinstance(model, nn.Module) and in_train_mode(model)

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(seeded(seed, "data"))
        progress = progress or stack.enter_context(progress_bar("Auditing", group.is_main))
        about = Provenance(data=str(images)) | (about or {}) if isinstance(images, str | Path) else about
        batches = Batches(images := opened(images, model), labels, None if isinstance(targets, bool) else targets)
        candidates = None if candidates is None else as_candidates(candidates)
        example = next(batches.chunks(2)).images
        user = stack.enter_context(user_model(model, example))
        example = example.to(user.device, copy=True)
        check_class_order(model, images, user.classes)
        data = identity.survey(
            batches, memory.batch_size(example), user.classes, targeted, reject, training_images(model)
        )
        among = allowed_classes(restrict, batches, user.classes, reject)
        goal = replace(Targeted() if targeted else Goal() if reject is None else WrongAccepted(reject), among=among)
        fitting = sizing.fit_in_memory(user, example, repair, stack)
        size = batch_size or sizing.batch_size(example, fitting, data.count, group.size, folder)
        for chunk in () if candidates is None else batches.chunks(size):
            check_candidates(candidates, chunk, data.count, threat)
        settings: Settings = {
            "model": weights_digest(model) + (" in train mode" if train_mode else ""),
            "data": data.images,
            "images": data.count,
            "shape": list(example.shape[1:]),
            "threat": threat.to_json(),
            "effort": effort,
            "seed": int(seed),
            "attacks": [identity.as_typed(attack) for attack in attacks],
            "targets": data.targets,
            "source": None if source is None else weights_digest(source),
            "repair": repair,
            "png": png,
            "batch_size": size,
            "squall": VERSION,
            "protocol": PROTOCOL,
            "reject": None if reject is None else int(reject),
            "restrict": None if among is None else list(among),
            "candidates": None if candidates is None else digest(raw(candidates)),
            "checks": list(CHECKS) if check else [],
            "repairs": list(REPAIRS) if repair else [],
            "parts": identity.parts(user, example, threat, attacks, source),
        }

        passes = data.count * (sum(attack.passes for attack in attacks) + EFFORTS[effort].budget.steps)
        probe = probe_task(user, batches, data.count, threat, goal)
        if folder is not None and open_folder(folder, settings, group, stack):
            return finished(folder, group)
        preparation = Preparation(user, probe, settings, passes, min(fitting, PROBE_BATCH), stack)
        first_look = partial(preparation.diagnose, train_mode, data.seen)
        if folder is None:
            records, diagnosis = Records() if labels is not None else Records.temporary(), first_look()
        else:
            records, diagnosis = Records(folder / UNFINISHED), stored_diagnosis(folder, first_look, group)

        setup = preparation.setup(diagnosis, source)
        if group.is_main:
            left = max(data.count - len(records.numbers()) * size, 0)
            sizing.announce_duration(setup, probe, min(size, fitting, data.count), left / group.size)
        checks = [each for each in CHECKS.values() if each.applies(setup)]
        auditor = Auditor(setup, threat, goal, attacks, checks if check else [], candidates)
        job = Passes(auditor, batches, records, memory.MicroBatches(batch_size or min(size, fitting)), group)
        whole = job.run(progress)
        if folder is None or group.is_main:
            notes = without_folders(provenance(images, batches, user) | (about or {}))
            result = conclude(job, whole, checks, notes, time.perf_counter() - began)
        if folder is None:
            result.device = images.device if isinstance(images, Tensor) else result.device
            return result
        if group.is_main:
            result.save(folder)
        return finished(folder, group)


def check_arguments(threat: Threat, effort: str, seed: int, attacks: Sequence[Any], batch_size: int | None) -> None:
    check_threat(threat)
    one_of(EFFORTS, effort=effort)
    at_least(0, seed=seed)
    at_least(1, batch_size=1 if batch_size is None else batch_size)
    if isinstance(threat.eps, Tensor):
        raise InputError("an audit has one radius for all images; give eps as a plain number")
    for attack in attacks:
        if not isinstance(attack, Attack):
            raise InputError(f"attack={attack!r} is not an attack; give one such as squall.attacks.PGD(steps=40)")


def provenance(images: Any, batches: Batches, model: UserModel) -> Provenance:
    found: Provenance = {"model": type(model.module).__name__, "outputs": model.classes, "device": str(model.device)}
    found |= {"squall": VERSION, "torch": str(torch.__version__), "normalization": normalization(model.module)}
    if isinstance(images, ImageSet):
        resize = asdict(images.resize) if images.resize else None
        found |= {"classes": images.classes, "mapping": images.mapping, "resize": resize, "names": images.names}
        return found
    classes, names = batches.described()
    found["classes"] = class_names(model.module) or classes
    return found | {"names": names} if names else found
