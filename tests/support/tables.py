"""Small datasets of tables and folders. Each class has its own size, so a wrong label shows."""

import re
import shlex

import pytest

from input_pipeline.errors import DataError
from input_pipeline.indexing import digests, sources
from input_pipeline.indexing.splitting import Splitting
from input_pipeline.options import LayoutOptions
from tests.support import data
from tests.support.layouts import put

TRAIN = {"ant": 3, "queen bee": 4, "é": 5}
VAL = {"ant": 2, "queen bee": 1, "é": 3}


def photos(root, pattern, sizes=TRAIN, first=0, kind="JPEG"):
    """Writes each class's images at `pattern`. Returns their paths with their classes."""
    names = [name for name, size in sizes.items() for _ in range(size)]
    rows = [
        (pattern.format(n=n, name=name, odd=n % 2), name) for n, name in enumerate(names, first)
    ]
    for n, (file, _) in enumerate(rows, first):
        put(root / file, data.encoded(data.picture(n, size=(8, 8)), kind))
    return rows


def table(path, *rows):
    return put(path, "".join(f"{','.join(map(str, row))}\n" for row in rows))


def read(path, validation_labels=None, validation_path=None, **options):
    others = (other and str(other) for other in (validation_path, validation_labels))
    return sources.locate(str(path), *others, LayoutOptions(**options)).index(None)


def rows_of(index, root):
    """Each split's sorted pairs of an image and its class, or its classes."""

    def classes(label):
        return "+".join(index.classes[number] for number in index.classes_of(label))

    splits = index.train, index.validation
    return [sorted(zip(s.names_from(root), map(classes, s.labels), strict=True)) for s in splits]


def refusal(path, **options):
    with pytest.raises(DataError) as caught:
        read(path, **options)
    return str(caught.value)


def obeying(path, message, which=0):
    """The dataset with one of the keys that the message gives."""
    typed = re.findall(r"--config\.data\.(\S+?)[.,]?(?:\s|$)", message)[which]
    key, value = shlex.split(typed)[0].split("=")
    return read(path, **{key: int(value) if key == "class_level" else value})


def divided(manifest, *rule, **keys):
    """The splits that a new run has."""
    return Splitting(*rule, **keys).of(digests.added(manifest, None))
