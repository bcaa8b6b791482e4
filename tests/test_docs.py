import json
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

from squall.attacks.repairs import REPAIRS
from squall.cli import main
from squall.evaluation.checks import CHECKS
from squall.runtime.seeding import seeded

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = json.loads((ROOT / "tests/examples-0.1.0.json").read_text(encoding="utf-8"))


# On these pages the commands run too, in order with the Python.
WALKTHROUGHS = ("checkpoint.md", "shipping.md")


def examples(page):
    kinds = "python|sh" if page.name in WALKTHROUGHS else "python"
    found = re.findall(rf"^```({kinds})\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [text if kind == "python" else f"commands({text!r})" for kind, text in found]


def commands(text):
    for line in text.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        assert program == "squall"
        with pytest.raises(SystemExit, match=r"^0$"):
            main(words)


def run(name, blocks):
    names = {"__name__": "example", "commands": commands}
    with seeded(0), mock.patch.dict(CHECKS), mock.patch.dict(REPAIRS):
        for example in blocks:
            exec(compile(example, name, "exec"), names)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page.name, examples(page))


@pytest.mark.parametrize("page", RELEASED)
def test_the_examples_of_the_first_release_run_unchanged(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, RELEASED[page])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def listed(heading):
    """The first column of the table under this heading of the page on reports."""
    section = (ROOT / "docs/reports.md").read_text(encoding="utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    return set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE))


def test_every_check_is_explained():
    assert listed("Checks") == set(CHECKS)


def test_every_finding_is_explained():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src/squall/evaluation").rglob("*.py"))
    patterns = r'Finding\(\s*"(\w+)"', r'finding = "(\w+)"', r'(?:words|errors|\."),\s+"([a-z]+_\w+|stateful)"'
    assert {name for pattern in patterns for name in re.findall(pattern, source)} == listed("Findings")


def test_every_repair_is_explained():
    page = (ROOT / "docs/audit.md").read_text(encoding="utf-8")
    assert [name for name in REPAIRS if f"`{name}`" not in page] == []
