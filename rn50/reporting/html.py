"""Fills the templates of the self-contained pages. Whatever is put in stays text."""

from pathlib import Path
from typing import Any

import jinja2

from rn50 import text
from rn50.text import count_of, duration

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    count_of=count_of, duration=duration, commas="{:,}".format, percent="{:.1%}".format
)


def render(template: str, **values: Any) -> str:
    """The page that a file of `templates/` makes of those values."""
    return text.printable(_TEMPLATES.get_template(template).render(**values))
