"""The result of an audit, and the folder that stores it."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch

from squall.core import threats
from squall.core.errors import InputError
from squall.evaluation.records import read_images, write_images
from squall.reports import exports
from squall.reports.summary import without_folders
from squall.reports.tables import arrow_table
from squall.results.diagnosis import Diagnosis
from squall.results.figures import Figures
from squall.results.findings import AttackRun, CheckResult, Finding
from squall.results.outcomes import Outcomes
from squall.runtime import files

if TYPE_CHECKING:
    import pyarrow
    from matplotlib.figure import Figure

SUMMARY, OUTCOMES, ADVERSARIAL = "result.json", "outcomes.safetensors", "adversarial.safetensors"
WRITES = (SUMMARY, OUTCOMES, ADVERSARIAL, "report.html", "per_image.csv", "adversarial", "unfinished", "plan.json")


class Result(Figures):
    """What `audit` returns: its figures, which can be saved and loaded."""

    def __repr__(self) -> str:
        return f"<Result at {self.threat}: clean {self.clean}, robust {self.robust}, trusted={self.trusted}>"

    def _repr_html_(self) -> str:
        from squall.reports.notebook import result_html  # Matplotlib is slow to import

        return result_html(self)

    def to_arrow(self) -> "pyarrow.Table":
        """The rows of per_image.csv."""
        return arrow_table(exports.per_image_rows(self))

    def figure(self) -> "Figure":
        """The retry curves, clean and under attack. They are flat for a model that is not random."""
        from squall.reports.audit import retry_figure

        return retry_figure(self)

    def save(self, folder: str | Path) -> None:
        """Write report.html, result.json, per_image.csv and the images. A folder with another run is refused."""
        from squall.reports.audit import write_report

        folder = Path(folder).expanduser()
        with files.reserved(folder, self.settings, WRITES):
            write_images(folder / ADVERSARIAL, self.read_adversarial(), len(self.outcomes.labels))
            arrays = {name: torch.from_numpy(values) for name, values in self.outcomes.arrays().items()}
            files.write_tensors(folder / OUTCOMES, arrays | self.extras)
            exports.write_per_image(self, folder / "per_image.csv")
            if self.settings["png"]:
                exports.write_pngs(self, folder / "adversarial")
            write_report(self, folder / "report.html")
            # Last, so that a folder with this file is whole.
            files.write_json(folder / SUMMARY, self.to_json() | {"about": self.about})
        self.folder = folder.absolute()

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """The result that `save` wrote, in this release or an earlier one."""
        folder = Path(folder).expanduser().absolute()
        summary, tensors = files.read_json(folder / SUMMARY), files.read_tensors(folder / OUTCOMES)
        try:
            return cls(
                threats.from_json(summary["threat"]),
                summary["settings"],
                without_folders(summary["about"]),
                Diagnosis.from_json(summary["diagnosis"]),
                [Finding(**finding) for finding in summary["findings"]],
                [CheckResult(**check) for check in summary.get("checks", ())],
                [AttackRun(**attack) for attack in summary.get("attacks", ())],
                Outcomes.from_tensors(tensors),
                {name: tensors[name].clone() for name in ("progress", "example_rows", "example_images")},
                partial(read_images, folder / ADVERSARIAL),
                folder=folder,
            )
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder} does not hold a whole audit ({error!r}); run it again elsewhere") from None
