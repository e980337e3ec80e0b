"""Writes one self-contained HTML page about a run, or one that compares several.

rn50 report RUN... [--output=FILE.html]
"""

from collections.abc import Sequence
from pathlib import Path

from rn50 import text
from rn50.commands import outputs
from rn50.commands.options import Options
from rn50.errors import InputError


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__, takes_config=False, takes_paths=True)
    options.text(
        "output", "FILE.html", "Where to write it. By default, report.html in the first run."
    )
    values = options.parse(arguments)
    if not options.paths:
        raise InputError("Name a run folder: rn50 report RUN...")
    from rn50.reporting import history, page

    runs = [history.read(Path(path).expanduser()) for path in dict.fromkeys(options.paths)]
    output = outputs.checked(values.output or str(runs[0].folder / page.FILE), ".html")
    outputs.write(output, page.render(runs))
    print(text.inline(f"Wrote {output}."))
