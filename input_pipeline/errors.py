"""The one exception that this package raises for bad data."""


class DataError(Exception):
    """The data is missing or unusable. The message says what, where, and what to do."""
