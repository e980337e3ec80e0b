"""A real S3 server, MinIO, and a proxy in front of it that fails as a cloud does."""

import contextlib
import http.client
import http.server
import os
import sys
import threading
from pathlib import Path

from tests.support import jobs, slurm

BUCKET = "s3://bucket"
KEY, SECRET = "key-of-the-tests", "secret-of-the-tests"
_UP = "import sys; from rn50.buckets.stores import store_at; store_at(sys.argv[1]).names()"
_COPY = """
import shutil, sys
from rn50.buckets.stores import store_at

bucket, name = sys.argv[1].rsplit("/", 1)
with store_at(bucket).local(name) as copy:
    shutil.copytree(copy, sys.argv[2])
"""


def environment(address):
    """All that a client needs, so that none looks for a cloud."""
    own = {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_REGION": "us-east-1"}
    own |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    return own | dict.fromkeys(("NO_PROXY", "no_proxy"), "*")


class Server:
    """It runs on loopback, or else on that `host` of a private network."""

    def __init__(self, folder, host=None):
        minio = os.environ.get("MINIO", "minio")
        slurm.require(minio, root=False)
        (folder / "bucket").mkdir(parents=True)
        self._prefix = host.prefix if host else []
        self.address = f"{host.address if host else '127.0.0.1'}:{jobs.free_port()}"
        own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": folder}
        own |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        command = minio, "server", "--quiet", f"--address={self.address}", folder
        self._task = jobs.Task([*self._prefix, *command], own)
        jobs.started.remove(self._task)
        self._python(_UP, BUCKET)

    def download(self, url, target):
        self._python(_COPY, url, target)
        return target

    def close(self):
        self._task.end()

    def _python(self, *arguments):
        jobs.Task(
            [*self._prefix, sys.executable, "-c", *arguments], environment(self.address)
        ).expect()


def upload(folder, url):
    from input_pipeline.parallel import in_parallel
    from rn50.buckets import requests

    def send(path):
        requests.put(f"{url}/{path.relative_to(folder)}", path, None)

    list(in_parallel(send, [path for path in Path(folder).rglob("*") if path.is_file()]))
    return url


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to a server. `fault` may say otherwise, from a method and a path:

    an error's status and code, "hang", "cut" to drop an upload halfway, "lose" to drop its answer,
    or an event to hold the request for.
    """

    request_queue_size = 512

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.address = server.address, f"127.0.0.1:{self.server_port}"
        self.fault, self.requests, self.closing = lambda *_: None, [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # A client has given up.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path, self.headers.get("Range")))
        fault = proxy.fault(self.command, self.path)
        self.close_connection = isinstance(fault, str)
        if isinstance(fault, tuple):  # S3 echoes the credentials in some errors.
            text = f"<Error><Code>{fault[1]}</Code><Token-0>{SECRET}</Token-0></Error>".encode()
            return self.answer(fault[0], [("Content-Length", len(text))], text)
        if fault == "hang":
            return proxy.closing.wait()
        if isinstance(fault, threading.Event):
            fault.wait(jobs.DEADLINE)
        with contextlib.closing(http.client.HTTPConnection(proxy.target, timeout=60)) as server:
            sent = body[: len(body) // 2] if fault == "cut" else body
            server.request(self.command, self.path, sent, dict(self.headers))
            if fault == "cut":
                return None
            content = (response := server.getresponse()).read()
        headers = [pair for pair in response.getheaders() if pair[0] != "Transfer-Encoding"]
        headers += [("Content-Length", len(content))] * (not response.getheader("Content-Length"))
        return None if fault == "lose" else self.answer(response.status, headers, content)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


for _method in ("GET", "HEAD", "PUT", "POST", "DELETE"):
    setattr(_Handler, f"do_{_method}", _Handler.relay)
