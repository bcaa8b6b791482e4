"""Reading back the folder of adversarial images that an audit saved."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from squall.data.listing import Listing
from squall.runtime.files import read_json, write_json

OUTPUTS_SUFFIX = ".outputs.json"


def mark_as_outputs(sheet: Path, classes: Sequence[str] | None) -> None:
    """Say, beside `sheet`, that its labels count the outputs of a model with these classes, and are not names."""
    write_json(sheet.with_suffix(OUTPUTS_SUFFIX), {"classes": list(classes) if classes else None})


def as_audited(listing: Listing, sheet: Path, classes: Sequence[str] | None) -> Listing:
    """The listing of `sheet`, with what an audit said about its labels, if one wrote it. `classes` are the model's."""
    if (mark := sheet.with_suffix(OUTPUTS_SUFFIX)).is_file():
        return replace(listing, classes=read_json(mark).get("classes"), outputs=True)
    # Version 0.1 wrote no mark, but the audit's own summary tells whether this is the model that it ran on.
    if classes and sheet.parent.name == "adversarial":
        with suppress(ValueError):  # There is no summary, or it is another program's.
            about = read_json(sheet.parent.parent / "result.json").get("about", {})
            return replace(listing, outputs=about.get("classes") == list(classes))
    return listing
