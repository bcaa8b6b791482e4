"""The folder of an audit that is under way."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from squall.evaluation.result import WRITES, Result
from squall.results.diagnosis import Diagnosis
from squall.results.settings import Settings
from squall.runtime import files
from squall.runtime.processes import ProcessGroup

UNFINISHED, PLAN = "unfinished", "plan.json"


def open_folder(
    folder: Path, settings: Settings, logits: dict[str, Any], diagnose: Callable[[], Diagnosis], group: ProcessGroup
) -> Diagnosis:
    """Reserve `folder`, and return the diagnosis that it holds or now gets. `logits` are the model's, by device."""
    if group.is_main:
        files.reserve(folder, settings, WRITES)
        if not (folder / PLAN).exists():
            files.write_json(folder / PLAN, {"logits": logits, "diagnosis": diagnose().to_json()})
    group.wait()
    plan = files.read_json(folder / PLAN)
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
