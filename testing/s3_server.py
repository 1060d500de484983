"""A real S3 server on the loopback address, behind a proxy that counts requests and can make any of them fail."""

import contextlib
import http.client
import http.server
import os
import random
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from typing import NamedTuple

import pytest

_ERRORS = {"deny": (403, "AccessDenied"), "throttle": (503, "SlowDown"), "fail": (500, "InternalError")}


class Request(NamedTuple):
    method: str
    path: str
    sent: int = 0  # Bytes of the answer's body.


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(number, request)` may give a name in `_ERRORS`, or one of these:

    "drop" closes the connection, "lose" does so after the server has obeyed, "late" denies after the server has
    obeyed, and "cut" sends half of the answer.
    """

    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.lock = upstream, threading.Lock()
        self.requests, self.fault = [], lambda number, request: None
        # No client may look for credentials or an endpoint anywhere else.
        self.environment = {
            "AWS_ENDPOINT_URL": (url := f"http://127.0.0.1:{self.server_port}"),
            "AWS_ENDPOINT_URL_S3": url,
            "FSSPEC_S3_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1,localhost",
            "no_proxy": "127.0.0.1,localhost",
        }

    @contextlib.contextmanager
    def watching(self, fault=lambda number, request: None):
        """Gives the list of the block's requests."""
        before, self.requests, self.fault = self.fault, [], fault
        try:
            yield self.requests
        finally:
            self.requests, self.fault = [], before

    def handle_error(self, request, client_address):
        """A client may hang up at any time."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            requests, number = proxy.requests, len(proxy.requests)
            requests.append(Request(self.command, self.path))
        fault = proxy.fault(number, requests[number])
        if fault not in ("drop", *_ERRORS):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream)) as server:
                server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
                answer = server.getresponse()
                status, headers, body = answer.status, dict(answer.getheaders()), answer.read()
        self.close_connection = fault in ("drop", "lose", "cut")
        if fault in ("drop", "lose"):
            return
        if fault in ("late", *_ERRORS):
            status, code = _ERRORS.get(fault, _ERRORS["deny"])
            headers, body = {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        requests[number] = requests[number]._replace(sent=len(body))
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def s3_server():
    """Gives the proxy of a server with the bucket `bucket`. This process and its children use it meanwhile."""
    program = shutil.which("minio")
    try:
        import s3fs
    except ImportError:
        program = None
    if program is None:
        leave = pytest.fail if os.environ.get("SHARDWISE_S3_SERVER") == "required" else pytest.skip
        leave("needs s3fs, and minio on the PATH: micromamba create -p DIR -c conda-forge minio-server")
    port = _free_port()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = {"ROOT_USER": "dummy-key", "ROOT_PASSWORD": "dummy-secret", "BROWSER": "off", "UPDATE": "off"}
        server = subprocess.Popen(
            [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{folder}/data"],
            env={"HOME": folder, "PATH": os.environ["PATH"]} | {f"MINIO_{k}": v for k, v in settings.items()},
        )
        stack.callback(server.wait)
        stack.callback(server.kill)
        proxy = stack.enter_context(Proxy(port))
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(proxy.shutdown)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in proxy.environment.items():
            patch.setenv(name, value)
        while not _is_ready(port):
            assert server.poll() is None, "minio did not start"
            time.sleep(0.05)
        s3fs.S3FileSystem.clear_instance_cache()
        s3fs.S3FileSystem().mkdir("bucket")
        yield proxy


def _free_port():
    """Below those that the kernel hands out: the proxy or another test could take such a one while minio starts."""
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
        server.request("GET", "/minio/health/cluster")
        return server.getresponse().status == 200
    return False
