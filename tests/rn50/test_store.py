import contextlib
import errno
import functools
import os
import types

import numpy as np
import pytest

import rn50
from input_pipeline.labels import devkit
from input_pipeline.loading import reading
from rn50 import store
from rn50.errors import StorageError
from rn50.store import LockedError, Store, with_retries
from tests.support import jobs, layouts


def failing(function, number, every):
    calls = []

    def sometimes(*arguments):
        calls.append(None)
        if len(calls) % every == 0:
            raise OSError(number, os.strerror(number))
        return function(*arguments)

    return sometimes


def after(errors, function):
    """The function, once it has raised each of those errors."""

    def flaky(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return flaky


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO, errno.ETIMEDOUT])
@pytest.mark.parametrize("layout", ["folders", "official archives"])
def test_a_passing_error_is_never_a_bad_image(number, layout, tmp_path, monkeypatch):
    split, pread = layouts.index_of(layouts.write(layout, tmp_path)).train, os.pread
    expected = reading.read(split, np.arange(18))
    monkeypatch.setattr(os, "pread", failing(pread, number, every=5))
    assert reading.read(split, np.arange(18)) == expected

    monkeypatch.setattr(store, "retry_seconds", 0)
    monkeypatch.setattr(os, "pread", failing(pread, number, every=1))
    with pytest.raises(StorageError, match=os.strerror(number)):
        reading.read(split, np.arange(1))


def test_a_short_read_is_continued(folders, monkeypatch):
    split, pread = layouts.index_of(folders).train, os.pread
    expected = reading.read(split, np.arange(4))
    monkeypatch.setattr(os, "pread", lambda file, count, at: pread(file, min(count, 100), at))
    assert reading.read(split, np.arange(4)) == expected


def test_indexing_rides_out_passing_errors_too(folders, monkeypatch):
    from input_pipeline.indexing import sources

    source = sources.locate(str(folders))
    expected = source.index(None).fingerprint()
    monkeypatch.setattr(os, "scandir", failing(os.scandir, errno.ESTALE, every=7))
    assert source.index(None).fingerprint() == expected


def test_a_lasting_error_is_not_retried():
    calls = []
    with pytest.raises(FileNotFoundError):
        store.with_retries(lambda: calls.append(None) or os.stat("/no/such/file"))
    assert len(calls) == 1


def test_an_error_is_judged_by_its_number_and_not_by_its_words():
    calls = []

    def fail(error):
        calls.append(None)
        raise error

    for error in (ValueError(os.strerror(errno.ESTALE)), OSError(errno.EPERM, "Stale file handle")):
        with pytest.raises(type(error)):
            with_retries(fail, error)
    assert len(calls) == 2


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def interrupted():
        with Store(tmp_path).writing("a") as file:
            file.write(b"new")
            raise KeyboardInterrupt

    Store(tmp_path).write("a", "old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_a_lock_is_refused_until_it_is_closed(tmp_path):
    with Store(tmp_path).lock("lock"), pytest.raises(LockedError):
        Store(tmp_path).lock("lock")
    assert Store(tmp_path).lock("lock")


def test_the_devkit_is_not_called_damaged_for_an_error_of_its_storage(tmp_path, monkeypatch):
    root = layouts.write("official archives", tmp_path)
    expected, errors = layouts.index_of(root).fingerprint(), [OSError(errno.ESTALE, "Stale")]
    monkeypatch.setattr(devkit, "_read", after(errors, devkit._read))
    assert (layouts.index_of(root).fingerprint(), errors) == (expected, [])


def test_a_config_rides_out_an_error_of_its_storage(tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "import pathlib; from rn50.config import Config as get_config\n"
        "if not (tried := pathlib.Path(__file__).with_name('tried')).exists():\n"
        f"    tried.touch(); raise OSError({errno.ESTALE}, 'Stale file handle')"
    )
    assert rn50.load_config(path) == rn50.config.Config()


def test_array_record_is_waited_for_while_plain_reads_of_it_fail(tmp_path, monkeypatch):
    errors = [OSError(errno.EIO, "Input/output error")] * 5

    def read(_):
        if errors:
            raise RuntimeError("pread() failed")
        return [b"record"]

    reader = types.SimpleNamespace(read=read)
    monkeypatch.setattr(reading, "_array_record", functools.cache(lambda _: reader))
    monkeypatch.setattr(store, "read_through", after(errors, lambda _: None))
    assert with_retries(reading._read_array_record, b"shard", 0) == b"record"


def write_folder(run, name):
    with run.writing_folder(name) as path:
        path.mkdir(parents=True)
        for file in "abc":
            (path / file).write_text(file)


@pytest.mark.parametrize("copied", range(4))
def test_where_a_rename_is_a_slow_copy_a_kill_leaves_no_half_of_a_folder(
    copied, tmp_path, monkeypatch
):
    def slow(source, target):
        if source.is_file():
            return os.replace(source, target)
        target.mkdir()
        for file in sorted(source.iterdir())[:copied]:
            os.replace(file, target / file.name)
        raise KeyboardInterrupt

    write_folder(run := Store(tmp_path), "3")
    monkeypatch.setattr(type(tmp_path), "replace", slow)
    with pytest.raises(KeyboardInterrupt):
        write_folder(run, "6")
    assert "6" in run.names()
    assert [name for name in run.folders() if name.isdecimal()] == ["3"]
    run.delete_leftovers()
    assert run.names() == ["3"]


def test_once_a_store_has_been_seized_its_last_owner_can_change_nothing(tmp_path):
    old = Store(tmp_path).seize("old", "owner", b"", "old")
    write_folder(old, "3")
    old.write("rows", "first")
    with pytest.raises(LockedError):
        Store(tmp_path).seize("late", "owner", b"", "late")
    with contextlib.ExitStack() as begun:  # It is frozen in the middle of a write.
        begun.enter_context(old.writing("rows")).write(b"stale")
        Store(tmp_path).seize("new", "owner", b"old", "new")
        before = jobs.snapshot(tmp_path)
        for change in (
            begun.close,
            lambda: old.append("rows", "stale"),
            lambda: old.delete("3"),
            lambda: write_folder(old, "6"),
            (old / "logs").create,
        ):
            with pytest.raises(FileNotFoundError):
                change()
    assert jobs.snapshot(tmp_path) == before
    assert sorted(Store(tmp_path).names()) == [".job-new", "3", "owner", "rows"]


def test_a_rename_that_lands_and_reports_an_error_loses_nothing(tmp_path, monkeypatch):
    def unlucky(source, target):
        os.replace(source, target)
        if target.is_dir():
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(type(tmp_path), "replace", unlucky)
    write_folder(Store(tmp_path), "3")
    assert (Store(tmp_path).names(), Store(tmp_path / "3").read("c")) == (["3"], b"c")


def test_of_several_that_write_once_the_first_is_kept(tmp_path):
    for content in ("first", "second"):
        Store(tmp_path / "claims/1").write_once("file", content)
    assert [path.read_text() for path in tmp_path.glob("claims/*/*")] == ["first"]
