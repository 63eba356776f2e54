"""An S3 server on loopback, moto's, with a front that can be slow, fail and throttle."""

import math
import os
import re
import secrets
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

NO_ACCOUNT = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.devnull, "BOTO_CONFIG": os.devnull}
NO_ACCOUNT["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
_ERRORS = {403: ("Forbidden", "AccessDenied"), 500: ("Internal Error", "InternalError"), 503: ("Slow Down", "SlowDown")}


class Request(NamedTuple):
    method: str  # or LIST
    key: str  # or the prefix that is listed
    range: str | None
    signed_by: str | None  # the access key


@dataclass
class Bucket:
    name: str
    backend: object
    requests: list[Request] = field(default_factory=list)
    delay: float = 0  # seconds, added to each request
    before: object = None  # is called with each request before it is answered
    most_at_once: int = 0
    _at_once: int = 0
    _faults: list = field(default_factory=list)

    @property
    def url(self):
        return f"s3://{self.name}"

    def put(self, key, content=b""):
        self.backend.put_object(self.name, key, content)
        return f"{self.url}/{key}"

    def upload(self, path, key):
        """Copy a file or a folder to `key`, and return its URL."""
        path = Path(path)
        for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
            self.put(os.path.normpath(f"{key}/{file.relative_to(path)}"), file.read_bytes())
        return f"{self.url}/{key}"

    def keys(self):
        return sorted(self.backend.get_bucket(self.name).keys)

    def get(self, key):
        return self.backend.get_object(self.name, key).value

    def delete(self, key):
        self.backend.delete_object(self.name, key)

    def fail(self, status, key="", method="", times=math.inf):
        """Answer requests with 403, 500 or 503, which is throttling. `key` and `method` are regular expressions."""
        self._faults.append([status, key, method, times])

    def heal(self):
        self._faults.clear()

    def _fault(self, request):
        for fault in self._faults:
            status, key, method, times = fault
            if times > 0 and re.search(key, request.key) and re.search(method, request.method):
                fault[-1] -= 1
                return status
        return None


class Server:
    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        self._app, self._backend = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._buckets, self._counting, self._serving = {}, threading.Lock(), threading.Lock()
        self.environment = NO_ACCOUNT | {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        self.environment["AWS_MAX_ATTEMPTS"] = "3"

    def new_bucket(self, name=None):
        bucket = Bucket(name or f"test-{secrets.token_hex(4)}", self._backend)
        self._backend.create_bucket(bucket.name, "us-east-1")
        self._buckets[bucket.name] = bucket
        return bucket

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Request as Http

        http = Http(environ, populate_request=False, shallow=True)
        name, _, key = http.path[1:].partition("/")
        bucket, signer = self._buckets.get(name) or Bucket(name, None), http.headers.get("Authorization", "")
        method, key = ("LIST", http.args.get("prefix", "")) if "list-type" in http.args else (http.method, key)
        request = Request(method, key, http.headers.get("Range"), signer.partition("=")[2].partition("/")[0] or None)
        with self._counting:
            bucket.requests.append(request)
            bucket._at_once += 1
            bucket.most_at_once = max(bucket.most_at_once, bucket._at_once)
            status = bucket._fault(request)
        try:
            time.sleep(bucket.delay)
            if bucket.before:
                bucket.before(request)
            if status:
                start_response(f"{status} {_ERRORS[status][0]}", [("Content-Type", "application/xml")])
                return [f"<Error><Code>{_ERRORS[status][1]}</Code></Error>".encode()]
            with self._serving:  # S3's requests are atomic, and moto's are not
                return self._app(environ, start_response)
        finally:
            with self._counting:
                bucket._at_once -= 1


@contextmanager
def running_s3():
    from werkzeug.serving import WSGIRequestHandler, make_server

    class Quiet(WSGIRequestHandler):
        def log(self, *_):
            pass

    server = Server()
    http = make_server("127.0.0.1", 0, server, threaded=True, request_handler=Quiet)
    server.environment["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{http.server_port}"
    threading.Thread(target=http.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        http.shutdown()
