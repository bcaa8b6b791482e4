"""A paper's table as Markdown and as LaTeX. Names stay text in both."""

import re
import unicodedata

from squall.reports.tables import Cell, PaperTable

LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "'": r"\textquotesingle{}"},
    **{"`": r"\textasciigrave{}", "-": "-{}", "\N{INFINITY}": r"$_\infty$"},
}
# Accents that LaTeX's default fonts have: grave, acute, circumflex, tilde, diaeresis, ring, caron and cedilla.
ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0308": '"',
    "\u030a": "r",
    "\u030c": "v",
    "\u0327": "c",
}
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lamda mu nu xi pi rho sigma tau phi chi psi omega"
# booktabs' rules, or plain ones in a document without that package.
RULES = "".join(rf"\providecommand{{\{rule}rule}}{{\hline}}" for rule in ("top", "mid", "bottom"))


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$!#]", r"\\\g<0>", " ".join(text.split()))


def markdown(table: PaperTable) -> str:
    def cell(found: Cell | None) -> str:
        return "{} ({} to {})".format(*found.texts) + " †" * found.doubted if found else ""

    rows = [["Model", *map(markdown_text, table.columns)], [":--", *["--:"] * len(table.columns)]]
    for title, block in table.blocks.items():
        rows.append([f"**{markdown_text(title)}**", *[""] * len(table.columns)])
        rows += [[markdown_text(model), *map(cell, cells)] for model, cells in block.items()]
    return (
        "".join(f"| {' | '.join(row)} |\n" for row in rows)
        + f"\n{table.note}"
        + f" † {table.doubt}" * bool(table.doubt)
        + "\n"
    )


def latex_character(character: str) -> str:
    base, *marks = list(unicodedata.normalize("NFD", character))
    name = unicodedata.name(character, "").removeprefix("GREEK SMALL LETTER ").lower()
    if character in LATEX or (character.isascii() and character.isprintable()):
        return LATEX.get(character, character)
    if base.isascii() and len(marks) == 1 and marks[0] in ACCENTS:
        return rf"\{ACCENTS[marks[0]]}{{{base}}}"
    if name in GREEK.split():
        return rf"$\{name.replace('lamda', 'lambda')}$"
    code = f"[U+{ord(character):04X}]"
    # XeLaTeX and LuaLaTeX take any character, and pdfLaTeX would stop at it.
    return rf"\ifdefined\Umathcode {character}\else {code}\fi{{}}" if character.isprintable() else code


def latex_text(text: str) -> str:
    """In braces, so that a row which starts with a bracket or a star is not read as an option."""
    return "{" + "".join(map(latex_character, " ".join(unicodedata.normalize("NFC", text).split()))) + "}"


def latex(table: PaperTable) -> str:
    """A tabular, to `\\input` into a table environment."""

    def cell(found: Cell | None) -> str:
        if found is None:
            return ""
        value, low, high = found.texts
        mark = r"^\dagger" * found.doubted
        return rf"${value}{mark}$ {{\scriptsize $[{low}, {high}]$}}"

    def across(text: str) -> str:
        return rf"\multicolumn{{{len(table.columns) + 1}}}{{l}}{{{text}}} \\"

    lines = [RULES + "%", rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}", r"\toprule"]
    lines.append(" & ".join(["Model", *map(latex_text, table.columns)]) + r" \\")
    for title, block in table.blocks.items():
        lines += [r"\midrule", across(rf"\emph{latex_text(title)}")]
        lines += [" & ".join([latex_text(model), *map(cell, cells)]) + r" \\" for model, cells in block.items()]
    lines += [r"\bottomrule", across(rf"\footnotesize {latex_text(table.note)}")]
    lines += [across(rf"\footnotesize $^\dagger${table.doubt}")] * bool(table.doubt)
    return "\n".join([*lines, r"\end{tabular}", ""])
