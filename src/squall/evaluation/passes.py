"""The passes of an audit over its data. Each batch's record says how far it has come, so that any pass can resume."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import torch

from squall.core.errors import InputError
from squall.data import Batches, Chunk
from squall.evaluation import evidence
from squall.evaluation.auditor import ATTACK_LOG, Auditor
from squall.evaluation.checks import Audit
from squall.evaluation.checks.other_attack import Gains, OtherAttack
from squall.evaluation.records import Record, Records, joined
from squall.results.outcomes import Outcomes
from squall.runtime.memory import MicroBatches
from squall.runtime.processes import ProcessGroup

ATTACKED, CHECKED, FOLLOWED_UP = 1, 2, 3
# The entries of a record that do not have a row an image.
WHOLE = ("pass", "seconds", "progress", ATTACK_LOG, evidence.NOT_RUN)


@dataclass(frozen=True)
class Passes:
    """The processes of `group` take the batches in turn."""

    auditor: Auditor
    batches: Batches
    records: Records
    micro_batches: MicroBatches
    group: ProcessGroup

    @property
    def count(self) -> int:
        return self.auditor.setup.settings["images"]

    @property
    def size(self) -> int:
        return self.auditor.setup.settings["batch_size"]

    def run(self, progress: Callable[[int, int], None]) -> Record:
        """All the records end to end, once every pass is done."""
        done = set(self.records.numbers())
        progress(min(len(done) * self.size, self.count), self.count)
        for chunk in self.batches.chunks(self.size, skip=lambda number: number in done or not self.is_mine(number)):
            parts = self.micro_batches.map(partial(self.auditor.attack, chunk), len(chunk.images))
            self.records.put(chunk.number, joined(parts) | {"pass": torch.tensor([ATTACKED])})
            progress(min((chunk.number + 1) * self.size, self.count), self.count)
        whole = self.meet()

        if any(check.sampled for check in self.auditor.checks):
            sampled = evidence.sample(whole["first margin"], self.auditor.seed)
            numbers = set((sampled.nonzero()[:, 0] // self.size).tolist())
            whole = self.revise(CHECKED, numbers, partial(self.auditor.check, sampled=sampled), whole)
        if won := [check for check in self.auditor.checks if isinstance(check, OtherAttack) and self.won(check, whole)]:
            whole = self.revise(
                FOLLOWED_UP, range(len(whole["pass"])), partial(self.auditor.follow_up, checks=won), whole
            )
        return whole

    def is_mine(self, number: int) -> bool:
        return number % self.group.size == self.group.rank

    def meet(self) -> Record:
        """Wait for the other processes, and read what all have done."""
        self.group.wait()
        whole = self.records.joined()
        if len(whole["labels"]) != self.count:
            raise InputError(
                f"{len(whole['labels'])} of {self.count} images were audited; the data must be the same each time that "
                "it is read, and all processes must see one folder"
            )
        self.group.wait()
        return whole

    def won(self, check: OtherAttack, whole: Record) -> bool:
        found = evidence.gathered(check, whole)
        return isinstance(found, Gains) and self.auditor.setup.budget.escalates and bool(found.won_trial.any())

    def revise(
        self, number: int, batches: Collection[int], job: Callable[[Chunk, slice, Record], Record], whole: Record
    ) -> Record:
        """Put these batches through pass `number`, unless they have been."""

        def skip(batch: int) -> bool:
            return batch not in batches or not self.is_mine(batch) or bool(whole["pass"][batch] >= number)

        def revise_rows(chunk: Chunk, record: Record, rows: slice) -> Record:
            whole_batch = {name: record[name] if rows.start == 0 else record[name][:0] for name in WHOLE}
            return job(chunk, rows, {name: values[rows] for name, values in record.items()} | whole_batch)

        for chunk in self.batches.chunks(self.size, skip=skip):
            parts = self.micro_batches.map(
                partial(revise_rows, chunk, self.records.get(chunk.number)), len(chunk.images)
            )
            self.records.put(chunk.number, joined(parts) | {"pass": torch.tensor([number])})
        return self.meet()

    def audit(self, whole: Record) -> Audit:
        outcomes, setup = Outcomes.from_tensors(whole), self.auditor.setup
        own = outcomes.attacked if outcomes.own is None else outcomes.own
        return Audit(
            setup, self.auditor.threat, outcomes, float(outcomes.resisted(own, setup.settings["reject"]).mean())
        )
