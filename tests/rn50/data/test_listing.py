import csv

import pytest

from rn50.commands import data
from rn50.config import Config
from rn50.data import locating, manifests
from rn50.outputs import Output
from tests.support import jobs, layouts, tables

ODD = {"=cmd": 3, 'a, "b"': 3, "007": 2, "10": 11, "2": 2, "two\nlines": 2, "n01440764 tench": 2}
LAYOUTS = {
    **{name: layouts.IN_PLACE[name] for name in layouts.IN_PLACE if "TFDS" not in name},
    "odd names, held out": lambda root: tables.photos(root, "{name}/-{n};x.jpg", ODD) and root,
    "numbered folders": lambda root: (
        tables.photos(root, "{name}/{n}.jpg", {"10": 9, "2": 9}) and root
    ),
}


def index_of(config):
    return manifests.for_a_job(config, locating.locate(config.data), None, None).kept.manifest


def assert_the_list_gives_it_back(config, file):
    data.inspect(config, False, None, Output(file, "data"))
    before, config.data.labels = index_of(config), str(file)
    config.data.holdout_seed = 7
    assert index_of(config).fingerprint() == before.fingerprint()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_list_given_back_is_the_same_dataset(layout, tmp_path):
    config = Config()
    config.data.path = str(LAYOUTS[layout](tmp_path / "set") or tmp_path / "set")
    assert_the_list_gives_it_back(config, tmp_path / "lists/all.csv")


def test_so_it_is_for_splits_in_two_places_for_prepared_data_and_for_several_classes(tmp_path):
    layouts.folders(tmp_path / "set")
    config = Config()
    config.data.path, config.data.validation_path = (
        str(tmp_path / f"set/{n}") for n in ("train", "val")
    )
    assert_the_list_gives_it_back(config, tmp_path / "two.csv")

    config = Config()
    config.data.path = str(layouts.write("TFDS", tmp_path / "tfds"))
    assert_the_list_gives_it_back(config, tmp_path / "tfds.csv")

    rows = tables.photos(tmp_path / "many", "{n}.jpg", {"red fox|owl": 9, "owl": 9, "": 2})
    tables.table(tmp_path / "many/t.csv", *rows)
    config = Config()
    config.data.path, config.data.multi_label = str(tmp_path / "many"), True
    assert_the_list_gives_it_back(config, tmp_path / "many.csv")


def test_and_where_a_tables_numbers_put_the_class_folders_in_their_own_order(tmp_path):
    rows = tables.photos(tmp_path / "set", "{name}/{n}.jpg", {"zebra": 9, "ant": 9})
    numbered = tables.table(tmp_path / "t.csv", *((f, int(name == "ant")) for f, name in rows))
    config = Config()
    config.data.path, config.data.labels = str(tmp_path / "set"), str(numbered)
    assert index_of(config).classes == ("zebra", "ant")
    assert_the_list_gives_it_back(config, tmp_path / "all.csv")


def test_no_output_replaces_a_label_file_that_was_found_beside_the_data(reference, tmp_path):
    rows = tables.photos(tmp_path / "set", "{n}.jpg", {"ant": 9, "bee": 9})
    before = (found := tables.table(tmp_path / "labels.csv", *rows)).read_bytes()
    evaluate = "eval", f"--weights={reference}", "--data=set", "--output=labels.csv"
    for command in (("data", "set", "--list=labels.csv"), evaluate):
        assert (
            "holds the data's labels"
            in jobs.rn50(*command, "--overwrite", cwd=tmp_path).expect(2).err
        )
    assert found.read_bytes() == before


def test_the_command_lists_and_never_writes_over_its_table(tmp_path):
    rows = tables.photos(tmp_path / "set", "{n}.jpg", {"ant": 9, "bee": 9})
    tables.table(tmp_path / "t.csv", ("id", "x", "dx"), *((file, 5, name) for file, name in rows))
    flags = "data", "set", "--labels=t.csv", "--label_column=dx"
    jobs.rn50(*flags, "--list=all.csv", cwd=tmp_path).expect()
    with (tmp_path / "all.csv").open() as file:
        header, *listed = csv.reader(file)
    assert (header, sorted(tuple(row[:2]) for row in listed)) == (
        ["image", "label", "split"],
        sorted(rows),
    )
    assert [row[2] for row in listed] == 16 * ["train"] + 2 * ["validation"]
    assert (
        "never writes"
        in jobs.rn50(*flags, "--list=t.csv", "--overwrite", cwd=tmp_path).expect(2).err
    )
