"""Self-contained HTML pages. Everything that reaches a template is escaped, unless it is marked as markup."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from squall.runtime import files


@cache
def environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("squall.reports")
    found = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    found.filters["percent"] = "{:.1%}".format
    return found


def write_page(path: Path, template: str, **context: Any) -> None:
    files.write_text(path, environment().get_template(template).render(**context))
