"""Signs that a table does not mean what it seems to. Each `Ambiguity` stops the run."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set

from input_pipeline import names
from input_pipeline.labels import columns, multi_label, splits, text
from input_pipeline.labels.columns import Grid
from input_pipeline.labels.lookup import paths_in
from input_pipeline.manifest import Ambiguity
from input_pipeline.options import NO_COLUMN, LayoutOptions, flag

_FEW_CLASSES = 8
_OF_CLASSES = re.compile(r"(label|class|target)([ _]?(id|name)|e?s)?", re.IGNORECASE)


def missing_images(grid: Grid, split: int | None, options: LayoutOptions) -> list[str]:
    """The images that rows name and that are not there. Totals and unused splits do not count."""
    has_suffixes = columns.names_an_image(grid.rows[0][1][grid.image])
    left_out = names.VALIDATION if options.validates_on_test else names.TEST
    return [
        name
        for _, cells in grid.spare
        if (name := cells[grid.image]) and cells not in grid.above
        if columns.names_a_file(name) or not has_suffixes
        if split is None
        or splits.usual(columns.cell(cells, split), grid.heading(split)) != left_out
    ]


def on_images(grid: Grid, taken: Mapping[int, str], options: LayoutOptions) -> Iterator[Ambiguity]:
    """Ambiguities in which image a row means. `taken` is the image that each line was given."""
    for line, cells in grid.rows:
        if any(
            columns.names_a_file(rest)
            for own in cells
            if "\n" in own
            for rest in own.split("\n")[1:]
        ):
            message = (
                f"{grid.path}, line {line}: a quote is not closed, so later rows would be lost."
            )
            yield Ambiguity("open_quote", message)
    if not options.image_column and all(map(str.isdecimal, grid.values(grid.image))):
        for column in range(len(grid.rows[0][1])):
            pairs = zip(values := grid.values(column), grid.values(grid.image), strict=True)
            others = [
                v
                for v, n in pairs
                if columns.names_a_file(v) and not re.search(rf"(^|[/=\\])0*{n}\.", v)
            ]
            if 2 * len(others) > len(values):
                yield Ambiguity(
                    "image_column",
                    f"{grid.path} has such images as {max(values)} in its column "
                    f"{grid.name(column)}, and most are not there. Only the numbers in its column "
                    f"{grid.name(grid.image)} match files, and they may just count the rows. Give "
                    "the folder that holds those images.",
                )
    # If no row's folder is its image's, the table was only written on another machine.
    placed, strays = 0, []
    for line, cells in grid.rows if options.labels else ():
        name, image = cells[grid.image], taken.get(line, "")
        said, found = _folder(text.unguarded(name)), _folder(text.as_written(image))
        if said and found and not names.IN_A_SHARD.search(name):
            placed += 1
            if found not in (said, *map(_folder, paths_in(name))):
                strays.append((line, name, image))
    if 0 < len(strays) < placed:
        line, name, image = strays[0]
        yield Ambiguity(
            "moved_images",
            f"{grid.path}, line {line}: {name} is not there, so {image} would be taken for it. "
            f"Correct or remove such rows ({len(strays):,}).",
        )


def on_columns(
    grid: Grid, chosen: Sequence[int], split: int | None, options: LayoutOptions
) -> Iterator[Ambiguity]:
    """Ambiguities from cells that were passed over, and may hold classes or splits."""
    if len(chosen) == 1 and (long := grid.overflowing(chosen[0], split)):
        yield Ambiguity(
            "several_classes",
            f"{grid.path}, line {long[0][0]}: it goes on past the last heading, and only its first "
            f"class would be read. If an image has several, {multi_label.REMEDY}.",
        )
    header = [own for own in re.split(r"\s*[,;|\t]\s*", ",".join([[], *grid.above][-1])) if own]
    has_more = len(header) > 1 + len(grid.others()) and any(
        map(columns.IMAGE_HEADER.fullmatch, header)
    )
    if has_more and options.labels and not (chosen or grid.is_label_studios or options.class_level):
        yield Ambiguity(
            "empty_labels",
            f"{grid.path} has the headings {', '.join(header)[:200]}, and no label under any, so "
            "each image's folder would be its class. Fill the labels in, or remove that column.",
        )
    if len(chosen) == 1 and not options.label_column:
        yield from _on_rival_columns(grid, chosen[0])
    if not options.ignores_splits and split is None:
        for column in grid.others(*chosen):
            if splits.may_be_splits(values := grid.values(column), grid.heading(column)):
                yield Ambiguity(
                    "split_column",
                    f"{grid.path} has the column {grid.name(column)}, with "
                    f"{', '.join(sorted({*values} - {''}))[:100]}. If those are splits, add "
                    f"{flag('split_column', grid.name(column))} and such as "
                    f"{flag('split_values', 'VALUE=validation')}. If not, add "
                    f"{flag('split_column', NO_COLUMN)}.",
                )
    elif not options.split_column and split is not None:
        is_valid = names.role_of(grid.heading(split)) == names.VALIDATION
        if is_valid and 2 * sum(filter(None, map(text.truth, grid.values(split)))) > len(grid.rows):
            yield Ambiguity(
                "split_column",
                f"The column {grid.name(split)} of {grid.path} would put most images in the "
                f"validation split. If it is no split, add {flag('split_column', NO_COLUMN)}.",
            )


def on_classes(grid: Grid, classes: Set[str], options: LayoutOptions) -> Iterator[Ambiguity]:
    """Ambiguities in cells that were each read as one class."""
    if len(classes) == len(grid.rows) > _FEW_CLASSES and not options.label_column:
        yield Ambiguity(
            "class_for_each_image",
            f"{grid.path} gives each image a class of its own, such as {min(classes)}. "
            f"If that is a caption or an id, add {flag('label_column', 'NAME')}.",
        )
    elif "NA" in classes and len(classes) > 2 and all(re.fullmatch("[A-Z]{2}", n) for n in classes):
        yield Ambiguity(
            "no_label",
            f"{grid.path} has NA among other codes. If it means none, remove those rows.",
        )
    elif (short := {name for name in classes if len(name) < 2}) and short <= {"?", "-", "."}:
        yield Ambiguity(
            "no_label",
            f"{grid.path} has {min(short)} among its classes. If it means none, write "
            f"{names.NO_LABEL} there.",
        )
    elif cell := multi_label.suspect(classes):
        yield Ambiguity(
            "several_classes",
            f'{grid.path} has cells such as "{cell}", and each would be one class. '
            f"If they hold several, {multi_label.REMEDY}.",
        )


def _on_rival_columns(grid: Grid, chosen: int) -> Iterator[Ambiguity]:
    """`label` beside `class` is harmless only where they say the same, by name and by number."""
    rivals = [c for c in grid.others(chosen) if _OF_CLASSES.fullmatch(grid.heading(c))]
    may_lose = _OF_CLASSES.fullmatch(own := grid.heading(chosen)) or own.lower() == "category"
    for other in rivals if may_lose else ():
        if not columns.go_together(grid.values(chosen), grid.values(other)):
            yield Ambiguity(
                "label_column",
                f"{grid.path} has the columns {grid.name(chosen)} and {grid.name(other)}, which "
                f"differ, and the first would be the class. For the second, add "
                f"{flag('label_column', grid.name(other))}.",
            )


def _folder(path: str) -> str:
    return "".join(names.folders(path)[-1:]).strip(".")
