"""The manual says what the code does, and leads nowhere that is gone."""

import re

import pytest

from rn50.cli.commands import COMMANDS
from rn50.config import Config, settings
from scripts import make_reference
from tests.support.data import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
ENTRIES = list(settings.entries(Config()))


def test_the_generated_pages_are_current():
    for path, expected in make_reference.pages().items():
        assert path.read_text() == expected, "Run `make docs`."


def test_every_key_is_listed_with_its_default_and_what_is_allowed():
    lines = (ROOT / "docs/configuration.md").read_text().splitlines()
    rows = [line[2:-2].split(" | ") for line in lines if line.startswith("| `")]
    for (key, default, _, resume, meaning), entry in zip(rows, ENTRIES, strict=True):
        shown = f"{entry.value:.6g}" if isinstance(entry.value, float) else entry.value
        assert (key, default, meaning) == (f"`{entry.key}`", f"`{shown}`", entry.doc)
        assert (resume == "yes") == entry.may_change
    allowed = {row[0]: row[2] for row in rows}
    assert allowed["`sync.rule`"] == "`bsp`, `easgd`, `gosgd`"
    assert allowed["`steps`"] == "a whole number, above 0, or `None`"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@EACH_PAGE
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@EACH_PAGE
def test_the_commands_and_keys_that_a_page_types_exist(page):
    text = page.read_text()
    assert set(re.findall(r"(?:^|`)rn50 ([a-z]+)", "\n".join(code_in(text)), re.M)) <= {*COMMANDS}
    keys = set(re.findall(r"--config\.((?!extra\.)[a-z_][\w.]*\w)", text))
    assert keys <= {entry.key for entry in ENTRIES}


def code_in(text):
    return re.findall(r"(?s)(?<=```sh\n).*?(?=```)|(?<=`)rn50 [^`\n]*", text)


def test_the_readme_lists_every_page_and_the_map_every_folder():
    readme, guide = ((ROOT / name).read_text() for name in ("README.md", "docs/architecture.md"))
    assert [p.name for p in PAGES if p.name != "README.md" and f"{p.name})" not in readme] == []
    packages = [*ROOT.glob("rn50/**/__init__.py"), *ROOT.glob("input_pipeline/**/__init__.py")]
    assert [path.parent for path in packages if f"{path.parent.name}/" not in guide] == []
