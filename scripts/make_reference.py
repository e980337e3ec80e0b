"""Writes the two pages of the manual that come from the code: the commands, and the config's keys.

    python -m scripts.make_reference

A test fails while either page is out of date.
"""

import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rn50.cli.commands import COMMANDS, options_of
from rn50.config import Config, settings

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- `make docs` writes the rest of this page from the code. -->\n"


def pages() -> dict[Path, str]:
    """What each page should hold: its own text up to `MARK`, and then the generated part."""
    generated = {DOCS / "commands.md": _commands(), DOCS / "configuration.md": _keys()}
    return {
        path: path.read_text().partition(MARK)[0] + "\n".join([MARK, *lines])
        for path, lines in generated.items()
    }


def _commands() -> Iterator[str]:
    for name in COMMANDS:
        options = options_of(name)
        summary, usage, *remarks = options.usage.strip().split("\n\n")
        yield f"## `rn50 {name}`\n"
        yield "\n".join([summary, *remarks]) + "\n"
        yield f"```sh\n{textwrap.dedent(usage)}\n```\n"
        yield _table(
            ("Flag", "Meaning"), ((f"`{flag}`", doc) for flag, doc in options.shown.items())
        )


def _keys() -> Iterator[str]:
    def section(entry: settings.Entry) -> str:
        return entry.key.rpartition(".")[0]

    for name, entries in itertools.groupby(settings.entries(Config()), section):
        yield f"## `{name}`\n" if name else "## The run\n"
        yield _table(("Key", "Default", "Allowed", "Resume", "Meaning"), map(_row, entries))


def _row(entry: settings.Entry) -> tuple[str, ...]:
    default = f"{entry.value:.6g}" if isinstance(entry.value, float) else entry.value
    allowed = re.sub(r", such as \(.*?\)", "", entry.expectation)
    if allowed.startswith("one of "):
        allowed = re.sub(r"(\w+)", r"`\1`", allowed.removeprefix("one of "))
    allowed += ", or `None`" * entry.optional
    return f"`{entry.key}`", f"`{default}`", allowed, "yes" * entry.may_change, entry.doc


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others, ""])


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
