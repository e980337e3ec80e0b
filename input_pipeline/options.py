"""What a user says of a dataset's layout, so that nothing need be guessed."""

import shlex
from pathlib import Path
from typing import NamedTuple

from input_pipeline import names

NO_COLUMN = "none"  # As `split_column` or `split_by`.


class LayoutOptions(NamedTuple):
    """The fields are the keys of `config.data` with those names, which document them."""

    labels: Path | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    split_values: str | None = None
    multi_label: bool = False
    class_level: int | None = None
    skip_folders: str | None = None
    validation_split: str = names.VALIDATION
    split_by: str | None = None
    accept: str | None = None

    @property
    def validates_on_test(self) -> bool:
        """Whether the test split takes the place of the validation split."""
        return self.validation_split == names.TEST

    def role_of(self, name: str, *, exactly: bool = False) -> str | None:
        """The split that a name is for, once `validation_split` is taken into account."""
        read = names.role_when_testing if self.validates_on_test else names.role_of
        return read(name, exactly=exactly)

    @property
    def names_a_column(self) -> bool:
        """Whether it says what any column of a table is."""
        split = self.split_column and not self.ignores_splits
        return bool(self.image_column or self.label_column or split or self.split_values)

    @property
    def ignores_splits(self) -> bool:
        """Whether no column of a table is to be taken for the split."""
        return (self.split_column or "").lower() == NO_COLUMN

    @property
    def ignores_subjects(self) -> bool:
        """Whether no ids, such as a patient's, are to keep images in one split."""
        return (self.split_by or "").lower() == NO_COLUMN

    @property
    def accepted(self) -> list[str]:
        """The kinds of ambiguity that the user has dismissed."""
        return (self.accept or "").replace(",", " ").split()

    def accepting(self, *kinds: str) -> str:
        """What to type to dismiss those kinds of ambiguity too, for a message."""
        return flag("accept", ",".join(dict.fromkeys([*self.accepted, *kinds])))

    def skips(self, image: str) -> bool:
        """Whether that path leads through one of the `skip_folders`."""
        if not self.skip_folders:
            return False
        skipped = {names.folded(name.strip()) for name in self.skip_folders.split(",")}
        return not skipped.isdisjoint(names.folders(image))


def flag(key: str, value: object = None) -> str:
    """What to type to set that key of `config.data`, for a message."""
    return f"--config.data.{key}" + ("" if value is None else f"={shlex.quote(str(value))}")
