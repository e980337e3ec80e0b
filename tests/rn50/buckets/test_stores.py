"""A bucket keeps a store's promises, however its requests fail."""

import itertools
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from rn50 import store
from rn50.buckets import requests
from rn50.buckets.stores import store_at
from rn50.errors import InputError, StorageError
from rn50.store import LockedError
from tests.support import jobs, s3

pytestmark = pytest.mark.cluster


@pytest.fixture(autouse=True)
def _be_impatient(monkeypatch):
    monkeypatch.setattr(store, "retry_seconds", 2)


def first(count, fault, method="PUT", part=""):
    """A fault for the first few such requests."""
    calls = itertools.count()
    return lambda own, path: (
        fault if own == method and part in path and next(calls) < count else None
    )


def write_checkpoint(run, name):
    with run.writing_folder(name) as path:
        (path / "state").mkdir(parents=True)
        for file in ("_CHECKPOINT_METADATA", "state/weights", "state/more"):
            (path / file).write_text(file)


@pytest.mark.parametrize("size", [1000, 11 * 2**20])
@pytest.mark.parametrize(
    ("count", "fault"), [(6, (503, "SlowDown")), (1, "hang"), (2, "cut"), (1, "lose")]
)
def test_a_passing_fault_costs_only_time(count, fault, size, proxy, url):
    (run := store_at(url)).write("file", "before")
    proxy.fault = first(count, fault)
    run.write("file", content := os.urandom(size))
    proxy.fault = first(count, fault, "GET")
    assert run.read("file") == content


def test_an_upload_that_is_cut_in_half_leaves_the_old_file_and_no_checkpoint(proxy, url):
    (run := store_at(url)).write("file", "before")
    write_checkpoint(run, "3")
    proxy.fault = lambda method, path: "cut" if method == "PUT" and "weights" not in path else None
    with pytest.raises(OSError, match="does not answer"):
        run.write("file", "after" * 100)
    proxy.fault = first(99, "cut", part="more")
    with pytest.raises(OSError, match="does not answer"):
        write_checkpoint(run, "6")
    assert (run.read("file"), run.folders()) == (b"before", ["3"])
    run.delete_leftovers()
    assert sorted(run.names()) == ["3", "file"]


def test_a_half_deleted_checkpoint_does_not_count(proxy, url, monkeypatch):
    write_checkpoint(run := store_at(url), "3")
    delete = requests.delete
    monkeypatch.setattr(requests, "delete", lambda url: (delete(url), sys.exit()))
    with pytest.raises(SystemExit):
        run.delete("3")
    assert (run.names(), run.folders()) == (["3"], [])


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ((400, "ExpiredToken"), StorageError, "the credentials have expired"),
        ((503, "SlowDown"), StorageError, r"overloaded or failing \(SlowDown\)"),
        ((403, "InvalidAccessKeyId"), InputError, r"refuses the request \(InvalidAccessKeyId\)"),
        ((404, "NoSuchBucket"), InputError, "there is no such bucket"),
    ],
)
def test_a_lasting_fault_is_named_and_never_quoted(fault, kind, message, proxy, url):
    proxy.fault = lambda *_: fault
    with (
        pytest.raises(kind, match=f"{url}/file: .*{message}") as caught,
        store.naming_errors(InputError),
    ):
        store_at(url).read("file")
    assert s3.SECRET not in "".join(traceback.format_exception(caught.value))


def test_credentials_come_from_the_usual_file_and_are_read_again_once_expired(
    proxy, url, tmp_path, monkeypatch
):
    def save(secret):
        file.write_text(f"[default]\naws_access_key_id={s3.KEY}\naws_secret_access_key={secret}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(InputError, match="aws configure"):
        store_at(url).names()
    save("old")
    expired = first(1, (400, "ExpiredToken"), "GET")
    proxy.fault = lambda *request: (save(s3.SECRET), expired(*request))[1]
    assert store_at(url).names() == []


def test_without_the_extra_it_gives_the_pip_line(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(InputError, match=r"pip install '\.\[buckets\]'"):
        store_at(url).names()


def test_of_jobs_that_race_for_a_run_just_one_gets_it(url):
    def seize(token):
        try:
            run.seize(token, "owner", before, token).close()
        except LockedError:
            return None
        return token

    run = store_at(url)
    for number in range(4):
        before = run.read("owner")
        (winner,) = filter(
            None, ThreadPoolExecutor(6).map(seize, [f"{number}{n}" for n in range(6)])
        )
        assert (run.read("owner").decode(), sorted(run.names())) == (
            winner,
            [f".job-{winner}", "owner"],
        )


def test_a_write_that_arrives_after_the_run_has_changed_hands_replaces_nothing(proxy, url):
    old = store_at(url).seize("old", "owner", b"", "old")
    (old / "logs").write("status", "at first")
    proxy.fault = first(1, released := threading.Event(), part="status")
    late = ThreadPoolExecutor(1).submit((old / "logs").write, "status", "stale")
    jobs.wait_for(lambda: [r[0] for r in proxy.requests if "status" in r[1]].count("PUT") == 2)
    new = store_at(url).seize("new", "owner", b"old", "new")
    (new / "logs").write("status", "fresh")
    released.set()
    with pytest.raises(FileNotFoundError, match="no longer has it"):
        late.result()
    old.append("metrics", "stale")
    for change in (
        old.flush,
        lambda: write_checkpoint(old / "checkpoints", "3"),
        lambda: old.delete("logs"),
    ):
        with pytest.raises(FileNotFoundError):
            change()
    assert not old.is_surely_held
    assert sorted(requests.below(url)) == [".job-new", "logs/status", "owner"]
    assert store_at(url).read("logs/status") == b"fresh"
    old.close()
    new.close()
