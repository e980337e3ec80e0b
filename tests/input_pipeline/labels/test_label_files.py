import tempfile
from pathlib import Path

import pytest

from input_pipeline.errors import DataError
from input_pipeline.labels import search, text
from input_pipeline.listing import Listing, Scan, Tag
from input_pipeline.manifest import Split
from tests.support import layouts

IMAGES = ["a.JPEG", "b c.png", "é.jpg"]
CLASSES = ["ant", "queen bee", "ant"]
FORMS = {
    "commas": "a.JPEG,ant\nb c.png,queen bee\né.jpg,ant\n",
    "a header, and no extensions": "image,label\na,ant\nb c,queen bee\né,ant",
    "Excel": "\ufeffsep=;\r\nname;class;;\r\na;ant;;\r\nb c;queen bee;;\r\né;ant;;\r\n;;;\r\n",
    "tabs and blank lines": "\n\na.JPEG\tant\n\nb c.png\tqueen bee\né.jpg\tant\n\n",
    "quotes": '"a.JPEG", "ant"\n"b c.png", "queen bee"\n\'é.jpg\', \'ant\'',
    "spaces and quotes": 'a.JPEG  ant\n"b c.png" "queen bee"\né.jpg ant',
    "bars, and old line ends": "a | ant\rb c | queen bee\ré | ant",
    "the class first": "class,file\nant,a.JPEG\nqueen bee,b c.png\nant,é.jpg",
    "an index from pandas": ",file,label\n0,a.JPEG,ant\n1,b c.png,queen bee\n2,é.jpg,ant",
    "a title, and others": "My labels\nz.jpg,cat\nA.jpeg,ant\nb c,queen bee\ne\u0301,ant\na,ant",
    "a wider class too": "file,superclass,class\na,x,ant\nb c,x,queen bee\né,x,ant",
    "Windows paths": "C:\\val\\a.JPEG,ant\nC:\\val\\b c.png,queen bee\nC:\\val\\é.jpg,ant",
}


def tags(content, images=IMAGES, role=None):
    content = content.encode() if isinstance(content, str) else content
    listing = Listing("folders", Split.of_files(Path("/"), images, 0), [], Path("/"), images)
    with tempfile.NamedTemporaryFile(suffix="f") as file:
        Path(file.name).write_bytes(content)
        scan = Scan(role or "train", is_alone=not role, label_file=Path(file.name))
        tagged = search.by_file(listing, scan, wary=False)
    return [tagged.tags[label] for label in tagged.split.labels]


@pytest.mark.parametrize("form", FORMS)
def test_label_files_work_as_people_save_them(form):
    assert tags(FORMS[form]) == list(map(Tag, CLASSES))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings(encoding):
    assert tags(FORMS["commas"].encode(encoding)) == list(map(Tag, CLASSES))


WESTERN = "café|Größe|coração|niño|blåbær|crème brûlée|œuf|l\u2019été|20°C|5 €|Öl|sää|Äänestys|µm"
WESTERN += "|Süßöl|þú"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_western_names_are_read_rightly(encoding):
    for name in WESTERN.split("|"):
        text.require_readable(content := f"a.jpg,{name}".encode(encoding), Path("f"))
        assert text.lines_of(content) == [(1, f"a.jpg,{name}")]


@pytest.mark.parametrize(
    "content",
    [
        *(
            f"a,{name}".encode("cp932")
            for name in ("犬", "猫", "りんご", "良品", "ネコ", "正常", "傷")
        ),
        *(f"a,{name}".encode("gbk") for name in ("狗", "鸟", "苹果", "合格", "A级", "A类")),
        "a,кошка".encode("cp1251"),
        *(f"a,{name}\nb c,x".encode() + b"\xe9" for name in ("café", "犬", "Bär")),
    ],
)
def test_names_that_would_be_garbled_are_refused(content):
    with pytest.raises(DataError, match="Save it as UTF-8"):
        tags(content)


def test_numbers_stay_numbers_also_as_a_spreadsheet_writes_them():
    assert tags("a.JPEG 2\nb c.png 0.0\né.jpg 010") == [Tag(number=n) for n in (2, 0, 10)]


@pytest.mark.parametrize("suffix", [".png", ""])
def test_the_index_of_pandas_and_other_splits_rows_name_no_images(suffix):
    rows = ",file,label\n0,{}2{s},c\n1,{}0{s},a\n2,{}1{s},b\n".replace("{s}", suffix)
    images, expected = ["0.png", "1.png", "2.png"], list(map(Tag, "abc"))
    assert tags(rows.replace("{}", ""), images) == expected
    both = rows.replace("{}", "val/") + f"3,train/0{suffix},z"
    assert tags(both, images, "validation") == expected


def test_images_named_by_numbers_are_not_taken_for_the_labels():
    assert tags("id,label\n0,1\n1,0\n2,1", ["0.png", "1.png", "2.png"]) == [
        Tag(number=n) for n in (1, 0, 1)
    ]


@pytest.mark.parametrize(
    ("content", "images", "message"),
    [
        ("a,ant\nb c,bee\n\né,ant\na,bee", IMAGES, "f, line 5: a has another label on line 1"),
        ("a,ant\nb c,\né,ant", IMAGES, "f, line 2: b c has no label"),
        ("a,ant\nb c\né,ant", IMAGES, "f, line 2: b c has no label"),
        ("a,ant\né,ant", IMAGES, "f has no label for 1 of the images, such as b c.png"),
        ("a,1,2\nb c,3,4\né,5,6", IMAGES, "f, line 1: it has 3 columns"),
        ("a 1 500\né 2 375", ["a.jpg", "é.jpg"], "f, line 1: any of 1 500 could be the class"),
        ("file,label,width\na,,5\nb c,,6\né,,7", IMAGES, "f, line 2: a has no label"),
        ("x,ant\na,ant", ["a.jpg", "a.png"], "f, line 2: a could be a.jpg or a.png"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_file_and_line(content, images, message):
    with pytest.raises(DataError, match=message):
        tags(content, images)


def test_two_label_files_that_disagree_are_refused_until_one_is_chosen(tmp_path):
    layouts.flat_with_unpacked_devkit(tmp_path)
    wrong = "".join(f"{example.name},{layouts.SYNSETS[0]}\n" for example in layouts.VAL)
    layouts.put(tmp_path / "labels.csv", wrong)
    with pytest.raises(DataError, match=r"labels\.csv and .*devkit_t12 give .* different labels"):
        layouts.index_of(tmp_path)
    layouts.assert_is_the_dataset(
        layouts.index_of(tmp_path, None, tmp_path / "ILSVRC2012_devkit_t12")
    )


def test_tensorflows_list_of_bare_synsets(tmp_path):
    layouts.class_folders(tmp_path / "train", layouts.TRAIN)
    layouts.flat(tmp_path / "val")
    synsets = "".join(f"{example.synset}\n" for example in layouts.VAL)
    layouts.put(tmp_path / "imagenet_2012_validation_synset_labels.txt", synsets)
    layouts.assert_is_the_dataset(layouts.index_of(tmp_path))
