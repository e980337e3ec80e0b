"""Requests to a bucket, by obstore. Each names a URL, and fails as a file system would.

obstore hangs in a fork of a process that has used it.
"""

import contextlib
import datetime
import errno
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rn50 import store
from rn50.errors import InputError

PIP_LINE = "pip install '.[buckets]'"

_STATUS, _CODE = re.compile(r"status code: (\d{3})"), re.compile(r"<Code>(\w{1,40})</Code>")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_NO_LOGIN = re.compile(r"token|credential", re.IGNORECASE)
_LARGEST_SINGLE_PUT = 5 * 2**20


class Object(NamedTuple):
    """What a bucket says of a file. `version` changes with its content."""

    url: str
    size: int
    version: dict[str, str]


class ConflictError(Exception):
    """A conditional write has met another version than the one it named."""


def get(url: str, start: int = 0, count: int | None = None) -> bytes:
    """A file's bytes, or up to `count` of them from `start`."""
    content = b""  # As for a range past the end.
    with _request(url) as (client, key):
        if count is None:
            content = client.get(key).bytes()
        elif count:
            content = client.get_range(key, start=start, length=count)
    return bytes(content)


def head(url: str) -> Object | None:
    """The file at that URL, if there is one."""
    with contextlib.suppress(FileNotFoundError), _request(url) as (client, key):
        return _object(url, client.head(key)) if key else None
    return None


def children(url: str) -> tuple[list[str], list[Object]]:
    """The URLs of the folders in a folder, and its files."""
    with _request(url) as (client, key):
        found = client.list_with_delimiter(key or None)
    top = url.removesuffix(key).rstrip("/")
    files = [_object(f"{top}/{o['path']}", o) for o in found["objects"] if o["path"] != key]
    return [f"{top}/{folder}" for folder in found["common_prefixes"]], files


def below(url: str) -> list[str]:
    """The files at any depth below a folder, by their paths from it."""
    with _request(url) as (client, key):
        found = client.list(key or None).collect()
    # A mounted bucket marks each folder by an empty file.
    paths = {o["path"] for o in found} - {key, *(o["path"].rpartition("/")[0] for o in found)}
    return sorted(path.removeprefix(key).lstrip("/") for path in paths)


def put(url: str, content: bytes | Path, over: Object | None) -> None:
    """Writes a file whole, if its URL still holds just the version `over`, or with None, nothing.

    A large file goes in parts, which takes no condition.
    """
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    mode = "overwrite" if size > _LARGEST_SINGLE_PUT else over.version if over else "create"
    with _request(url) as (client, key):
        client.put(key, content, mode=mode, chunk_size=_LARGEST_SINGLE_PUT, max_concurrency=3)


def delete(url: str) -> None:
    """Deletes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError), _request(url) as (client, key):
        client.delete(key)


def _object(url: str, meta: dict[str, Any]) -> Object:
    return Object(url, meta["size"], {key: meta[key] for key in ("e_tag", "version") if meta[key]})


@contextlib.contextmanager
def _request(url: str) -> Iterator[tuple[Any, str]]:
    """Gives the client and the key. An error never quotes the server, which may echo a token."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if not bucket:
        raise PermissionError(errno.EACCES, "it names no bucket", url)
    client = _client(scheme, bucket)
    from obstore import exceptions  # noqa: PLC0415

    try:
        yield client, key
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
        raise ConflictError(url) from None
    except (exceptions.BaseError, OSError, ValueError) as error:
        if getattr(error, "errno", None):  # It is of the local file that was to be sent.
            raise
        if cause := _cause(error):
            if cause[0] == errno.EKEYEXPIRED:
                _client.cache_clear()  # The next try looks for new credentials.
            raise OSError(*cause, url) from None


def _cause(error: Exception) -> tuple[int, str] | None:
    """The number and the words for one of obstore's errors. A range past the end is none."""
    said = str(error)
    status = int(found[1]) if (found := _STATUS.search(said)) else None
    code = found[1] if (found := _CODE.search(said)) else status and f"HTTP {status}"
    if status == 416:
        return None
    if code == "NoSuchBucket":
        return errno.ENODEV, "there is no such bucket"
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT, os.strerror(errno.ENOENT)
    if code in (*_EXPIRED, "HTTP 400"):  # An answer to HEAD has no text.
        return errno.EKEYEXPIRED, f"the credentials have expired ({code})"
    if _NO_LOGIN.search(said.partition("://")[0]) and not status:
        return errno.EKEYEXPIRED, "no valid credentials were found, so log in again"
    if "incorrectly configured region" in said or code == "AuthorizationHeaderMalformed":
        return errno.EINVAL, "the bucket is in another region, which AWS_REGION must name"
    if isinstance(error, ValueError):
        return errno.EINVAL, "a name has an empty part or a control character"
    if status is None or code == "RequestTimeout":
        return errno.ETIMEDOUT, "the bucket does not answer"
    if status in (408, 429) or status >= 500:
        return errno.EREMOTEIO, f"the bucket is overloaded or failing ({code})"
    return errno.EACCES, f"the bucket refuses the request ({code})"


@functools.cache
def _client(scheme: str, bucket: str) -> Any:
    try:
        import obstore.exceptions  # noqa: PLC0415
        import obstore.store  # noqa: PLC0415

        options = _aws_credentials(bucket) if scheme == "s3" else {}
    except ModuleNotFoundError as error:
        raise InputError(f"{scheme}://{bucket} needs {error.name}. Run `{PIP_LINE}`.") from error
    patience = datetime.timedelta(seconds=store.retry_seconds / 2)
    options["client_options"] = {"connect_timeout": patience, "read_timeout": patience}
    # Only an endpoint that the user has given can be plain HTTP.
    options["client_options"] |= {"timeout": "1 day", "allow_http": True}
    # After these few, `store.with_retries` takes over.
    options["retry_config"] = {"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=2)}
    try:
        return obstore.store.from_url(f"{scheme}://{bucket}", **options)
    except (obstore.exceptions.BaseError, ValueError):  # Its text may quote a key's file.
        raise InputError(
            f"The settings for {scheme}://{bucket} cannot be used. Check the bucket's name, and "
            f"the variables that begin with {'AWS_' if scheme == 's3' else 'GOOGLE_'}."
        ) from None


def _aws_credentials(bucket: str) -> dict[str, Any]:
    """obstore alone knows neither `~/.aws` nor single sign-on."""
    from botocore.exceptions import BotoCoreError  # noqa: PLC0415
    from obstore.auth.boto3 import Boto3CredentialProvider  # noqa: PLC0415

    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() == "true":
        return {}
    try:  # Boto renews credentials 15 minutes before they end.
        return {"credential_provider": Boto3CredentialProvider(ttl=datetime.timedelta(minutes=10))}
    except (BotoCoreError, ValueError):
        raise InputError(
            f"No usable credentials for s3://{bucket} were found. Run `aws configure`, or set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For a public bucket, set "
            "AWS_SKIP_SIGNATURE=true."
        ) from None
