"""From the records of all batches to a result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from squall.evaluation import evidence, notes
from squall.evaluation.auditor import ATTACK_LOG
from squall.evaluation.checks import Check
from squall.evaluation.passes import Passes
from squall.evaluation.records import Record, from_lines
from squall.evaluation.result import Result
from squall.results.findings import AttackRun, CheckResult, Finding
from squall.results.settings import Provenance

# The report shows this many images of the first batch: mostly ones that the attack turned, and a few that held best.
EXAMPLES, HELD_EXAMPLES = 6, 2


def conclude(job: Passes, whole: Record, checks: Sequence[Check[Any]], about: Provenance, seconds: float) -> Result:
    audit, diagnosis = job.audit(whole), job.auditor.setup.diagnosis
    if job.auditor.checks:
        results, findings = evidence.conclude(checks, whole, audit)
    else:
        results = [CheckResult(check.name, "skipped", 0, "The checks were switched off.") for check in checks]
        findings = [Finding("check_skipped", "The checks were switched off, so none has passed.", doubt=True)]
    classes = len(job.auditor.goal.among or range(about["outputs"]))
    findings += [*notes.about_the_model(diagnosis), *notes.about_the_labels(audit.outcomes, classes)]

    first = next(job.batches.chunks(job.size)).images.cpu()
    shown = examples(whole, len(first))
    return Result(
        job.auditor.threat,
        job.auditor.setup.settings,
        about | {"seconds": {"audit": seconds, "a_call": float(whole["seconds"].sum()) / job.count}},
        diagnosis,
        sorted(findings, key=lambda finding: not finding.doubt),
        results,
        totals([AttackRun(**run) for run in from_lines(whole[ATTACK_LOG])]),
        audit.outcomes,
        {"example_rows": shown, "example_images": first[shown], "progress": whole["progress"].sum(0)},
        job.records.images,
    )


def totals(runs: Sequence[AttackRun]) -> list[AttackRun]:
    """Each attack once, summed over the batches."""
    found: dict[tuple[str, str], AttackRun] = {}
    for run in runs:
        if before := found.get((run.name, run.budget)):
            sums = {name: getattr(run, name) + getattr(before, name) for name in ("images", "passes", "improved")}
            run = replace(run, **sums)
        found[run.name, run.budget] = run
    return list(found.values())


def examples(whole: Record, count: int) -> Tensor:
    """The rows to show, among the first `count`."""
    before, after = (
        (whole[name] == whole["labels"][:, None])[:count].float().mean(1) for name in ("clean", "attacked")
    )
    turned, held = (before - after).argsort(descending=True, stable=True), after.argsort(descending=True, stable=True)
    rows = dict.fromkeys(torch.cat([turned[: EXAMPLES - HELD_EXAMPLES], held]).tolist())
    return torch.tensor(list(rows)[:EXAMPLES])
