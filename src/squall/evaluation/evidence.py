"""Running the checks: their evidence goes into each batch's record, and their verdicts come from all the records."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from squall.core.errors import InputError, error_words
from squall.evaluation.checks import Audit, Check, Evidence, NotRun, Verdict
from squall.evaluation.records import Record, as_lines, from_lines
from squall.evaluation.setup import NOTHING_LEFT
from squall.results.findings import CheckResult, Finding
from squall.results.outcomes import EVIDENCE
from squall.runtime.calling import attempt
from squall.runtime.seeding import derive

NOT_RUN = "log/not run"
# The sampled checks get one image in this many, and no fewer than the least. If a fifth of the images that resist would
# give way to another attack, the least sample meets one of them 97 times in 100.
SAMPLE_SHARE, LEAST_SAMPLE = 16, 16


def sample(margins: Tensor, seed: int) -> Tensor:
    """A mask of the images for the sampled checks: a random choice of those that resist, and then the nearest others.

    Its size depends on the number of images alone.
    """
    luck = torch.rand(len(margins), generator=torch.Generator().manual_seed(derive(seed, "sample")))
    order = torch.where(margins <= 0, -luck, margins).argsort(stable=True)
    chosen = order[: max(LEAST_SAMPLE, len(margins) // SAMPLE_SHARE)]
    return torch.zeros_like(margins, dtype=torch.bool).index_fill_(0, chosen, True)


def key(check: Check[Any], field: str) -> str:
    return f"{EVIDENCE}{check.name}/{field}"


def measure(check: Check[Any], job: Callable[[Tensor], Evidence | NotRun], rows: Tensor, record: Record) -> None:
    """Add what `job` measures on these rows to the record. Whatever goes wrong is kept as the reason."""

    def columns() -> Record | NotRun:
        if isinstance(found := job(rows), NotRun):
            return found
        values = {field.name: getattr(found, field.name).detach().float().cpu() for field in fields(check.evidence)}
        if any(each.shape != rows.shape for each in values.values()):
            raise InputError(f"its evidence must have one number for each of the {len(rows)} images")
        return values | {"measured": torch.ones(len(rows))} if values else {}

    found = attempt(columns) if len(rows) else {}
    if not isinstance(found, dict):
        reason = found.reason if isinstance(found, NotRun) else f"It stopped with {error_words(found)}"
        record[NOT_RUN] = torch.cat([record[NOT_RUN], as_lines([[check.name, reason]])])
        return
    for name, values in found.items():
        column = record.get(key(check, name), torch.full((len(record["labels"]),), torch.nan))
        earlier = column[rows.cpu()].nan_to_num(0.0)  # a follow-up adds to its trial
        record[key(check, name)] = column.index_copy(0, rows.cpu(), earlier + values)


def gathered(check: Check[Any], record: Record) -> Evidence | None:
    """The check's evidence for all the images that it measured; None if it was given none."""
    if not fields(check.evidence):
        return check.evidence()
    if (measured := record.get(key(check, "measured"))) is None:
        return None
    return check.evidence(
        **{field.name: record[key(check, field.name)][measured > 0] for field in fields(check.evidence)}
    )


def conclude(checks: Sequence[Check[Any]], record: Record, audit: Audit) -> tuple[list[CheckResult], list[Finding]]:
    """How each check came out, and the findings that follow. Every check that did not pass casts doubt."""
    not_run, count = dict(from_lines(record[NOT_RUN])), len(record["labels"])
    results, findings = [], dict[str, Finding]()
    for check in checks:
        found = verdict(check, gathered(check, record), not_run.get(check.name), audit)
        given = int(record["sampled"].sum()) if check.sampled else count
        images = 0 if found.status == "skipped" else given if found.images is None else found.images
        results.append(CheckResult(check.name, found.status, images, found.message))
        if found.status == "skipped":
            words = f"The check {check.name} did not run, so it has not passed. {found.message}"
            findings.setdefault("check_skipped", Finding("check_skipped", words, doubt=True))
        elif found.status == "failed" or found.finding:
            name = found.finding or check.name
            findings.setdefault(name, Finding(name, found.message, doubt=found.status == "failed"))
    return results, list(findings.values())


def verdict(check: Check[Any], evidence: Evidence | None, not_run: str | None, audit: Audit) -> Verdict:
    found = Verdict("passed", "No image resisted the attack.")
    if not_run is not None:
        found = Verdict("skipped", not_run.removesuffix(".") + ".")
    elif evidence is not None:
        concluded = attempt(lambda: check.conclude(evidence, audit))
        crashed = isinstance(concluded, Exception)
        found = Verdict("skipped", f"It stopped with {error_words(concluded)}") if crashed else concluded  # type: ignore[assignment]
    if check.about_attack and not_run is None and (found.status != "passed" or found.finding):
        if audit.resisted < NOTHING_LEFT:
            return Verdict(
                "passed", f"Under {NOTHING_LEFT:.0%} of the calls resisted, so the figure cannot be much too high."
            )
        if not audit.threat.eps:
            return Verdict("passed", "At a radius of zero there is nothing to find.")
    return found
