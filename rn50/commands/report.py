"""`rn50 report`: a table of runs, and one HTML page about them."""

from pathlib import Path

from rn50 import files, text
from rn50.buckets.paths import as_path, is_in_bucket
from rn50.cli.options import Options
from rn50.outputs import Output
from rn50.reporting import history, page


def run(options: Options) -> None:
    """Prints the table, and writes the page."""
    values = options.values
    options.check_outputs()
    runs = [
        history.read_history(as_path(path).expanduser()) for path in dict.fromkeys(options.paths)
    ]
    own_page = runs[0].folder / files.REPORT  # The run itself writes that anew at each start's end.
    is_own = not values.output or Path(values.output).expanduser().resolve() == own_page
    if is_in_bucket(own_page):
        own_page, is_own = Path(files.REPORT), False
    is_own &= not (own_page.is_file() and page.is_edited(own_page.read_bytes()))
    output = Output.checked(
        values.output or str(own_page), "report", is_own or values.overwrite, ".html"
    )
    table = history.table(history.named(runs))
    contents = {csv: history.as_csv(table)} if (csv := options.outputs.get("csv")) else {}
    print(history.as_text(table, runs))
    for file, content in {output: page.render(runs, values.over), **contents}.items():
        file.write(content)
        print(text.inline(f"Wrote {file.path}."))
