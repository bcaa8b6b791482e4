"""The folder of an audit that is under way."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from squall.evaluation.records import Records
from squall.evaluation.result import SUMMARY, WRITES, Result
from squall.results.diagnosis import Diagnosis
from squall.results.settings import Settings
from squall.runtime import files
from squall.runtime.calling import attempt
from squall.runtime.processes import ProcessGroup

UNFINISHED, PLAN = "unfinished", "plan.json"


def open_folder(folder: Path, settings: Settings, group: ProcessGroup, stack: ExitStack) -> bool:
    """Hold `folder` for as long as `stack`, and make again what it has lost. Returns whether the audit is finished."""
    if group.is_main:
        stack.enter_context(files.reserved(folder, settings, WRITES))
        if (folder / SUMMARY).exists():
            mend(folder)
        Records(folder / UNFINISHED).drop_damaged()
    group.wait()
    return (folder / SUMMARY).exists()


def mend(folder: Path) -> None:
    """Write the pages of a finished audit again if any is missing; or, if its data is damaged, mark it unfinished."""
    try:
        result = Result.load(folder)
        next(result.read_adversarial())
    except (ValueError, OSError, SafetensorError):
        (folder / SUMMARY).unlink()
        return
    pages = ["report.html", "per_image.csv", *["adversarial/labels.csv"] * result.settings["png"]]
    if not all((folder / page).exists() for page in pages):
        result.save(folder)


def stored_diagnosis(folder: Path, diagnose: Callable[[], Diagnosis], group: ProcessGroup) -> Diagnosis:
    """The one that `folder` holds, or now gets."""
    if group.is_main and isinstance(attempt(partial(files.read_json, folder / PLAN)), Exception):
        files.write_json(folder / PLAN, {"diagnosis": diagnose().to_json()})
    group.wait()
    return Diagnosis.from_json(files.read_json(folder / PLAN)["diagnosis"])


def finished(folder: Path, group: ProcessGroup) -> Result:
    group.wait()
    if group.is_main:
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
    return Result.load(folder)
