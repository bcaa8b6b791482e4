import csv
import shutil
import subprocess

import pytest
from toys import linear, noisy

import squall
from squall import InputError, Linf

NET, IMAGES, LABELS = linear(count=32)
pytestmark = pytest.mark.filterwarnings("ignore:Glyph")
RADII = [2 / 255, 8 / 255]
ODD = r"[a] \input{x} 50% $1_&#^~ <b>|* é ł σ 模"  # noqa: RUF001


@pytest.fixture(scope="module")
def sweeps():
    settings = {"over": "eps", "values": RADII, "threat": Linf(0.1), "effort": "quick"}
    return {
        "plain": squall.sweep(NET, IMAGES, LABELS, **settings),
        ODD: squall.sweep(noisy(NET), IMAGES, LABELS, check=False, **settings),
    }


@pytest.fixture(scope="module")
def folder(sweeps, tmp_path_factory):
    squall.compare(sweeps).save(folder := tmp_path_factory.mktemp("table"))
    return folder


def test_only_audits_of_one_radius_are_paired(sweeps):
    comparison = squall.compare(sweeps)
    pairs = [[comparison.results[name].threat.eps for name in (d.first, d.second)] for d in comparison.differences]
    assert sorted(pairs) == [[eps, eps] for eps in RADII]
    assert squall.compare({str(eps): result for eps, result in sweeps["plain"].results.items()}).differences == []
    with pytest.raises(InputError, match="two audits of plain at"):
        squall.compare({"plain": list(sweeps.values())})


def test_the_table_has_each_figure_and_its_difference_from_the_first_model(sweeps, folder):
    rows = list(csv.DictReader((folder / "table.csv").read_text("utf-8-sig").splitlines()))
    row = next(row for row in rows if row["name"] == ODD and float(row["eps"]) > 0.02)
    ours, plain = (sweep.results[RADII[1]] for sweep in (sweeps[ODD], sweeps["plain"]))
    expected = ours.vote["robust"].value, ours.with_retries(10).high, ours.robust.value - plain.robust.value
    assert [float(row[name]) for name in ("vote", "retries_10_high", "difference")] == pytest.approx(expected, abs=1e-5)
    assert float(row["difference_low"]) < float(row["difference"]) < float(row["difference_high"])

    lines = (folder / "table.md").read_text("utf-8").splitlines()
    assert lines[0] == "| Model | Clean | L∞ 2/255 | L∞ 8/255 |"
    assert {line.replace(r"\|", "").count("|") for line in lines[:-2]} == {5}
    assert (lines[3].count("†"), lines[4].count("†")) == (0, 2)
    assert f"| {100 * ours.robust.value:.1f} (" in lines[4]
    assert "<b>|" not in (folder / "report.html").read_text("utf-8")
    assert (folder / "plot.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_and_names_stay_text(folder):
    (folder / "x.tex").write_text(r"\errmessage{a name was run}")
    (folder / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout


def test_saved_sweeps_are_compared_by_name(sweeps, squall_command, tmp_path):
    for name, sweep in zip(("a", "lr=0.1"), sweeps.values(), strict=True):
        sweep.save(tmp_path / name)
    assert list(squall.Sweep.load(tmp_path / "a").results) == RADII
    status, out, _ = squall_command("compare", f"k=5={tmp_path / 'a'}", tmp_path / "lr=0.1", "--out", tmp_path / "both")
    assert status == 0
    assert "k=5 at L∞ 8/255" in out
    assert "lr=0.1 at L∞ 2/255" in out


def test_each_shows_itself_and_gives_its_rows_and_figure(sweeps):
    result = sweeps[ODD].results[RADII[1]]
    for shown, rows in ((result, 32), (sweeps[ODD], 2), (squall.compare(sweeps), 4)):
        assert f"{100 * result.robust.value:.1f}" in shown._repr_html_()
        assert "<b>|" not in shown._repr_html_()
        assert shown.to_arrow().num_rows == rows
        assert shown.figure()._repr_png_().startswith(b"\x89PNG")
    assert result.to_arrow()["robust"].to_numpy().mean() == pytest.approx(result.robust.value)
