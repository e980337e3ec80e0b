import contextlib
import uuid

import pytest

from rn50.buckets import paths, requests
from tests.support import s3


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with contextlib.closing(s3.Server(tmp_path_factory.mktemp("minio"))) as own:
        yield own


@pytest.fixture
def proxy(server, monkeypatch):
    """The way to the server, for this process and the jobs that it starts."""
    with contextlib.closing(s3.Proxy(server)) as own:
        for name, value in s3.environment(own.address).items():
            monkeypatch.setenv(name, value)
        requests._client.cache_clear()
        paths._entries.cache_clear()
        yield own


@pytest.fixture
def url(proxy):
    """An empty folder in the bucket."""
    return f"{s3.BUCKET}/{uuid.uuid4().hex}"
