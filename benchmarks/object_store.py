"""Just enough of S3 on loopback, with a delay and a log of requests. moto is too slow to time."""

import hashlib
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape, unescape

BUCKET, KEY, SECRET = "lab", "AKIAONLYFORTHESETESTS", "a-secret-that-must-not-leak"
_PAGE = 1000


@dataclass
class Request:
    method: str
    """HTTP's, or LIST or COPY."""
    key: str
    at_once: int
    """The requests under way when it arrived, itself included."""
    sent: int = 0


class ObjectStore(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects: dict[str, bytes] = {}
        self.tags: dict[str, str] = {}
        self.parts: dict[str, dict[int, bytes]] = {}
        self.log: list[Request] = []
        self.delay, self.under_way, self.lock = 0.0, 0, threading.Lock()
        self.refuses: Callable[[Request], bool] = lambda request: False
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_) -> None:
        self.shutdown()
        self.server_close()

    @property
    def environment(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def put(self, key: str, contents: bytes) -> None:
        self.tags[key], self.objects[key] = hashlib.sha1(contents).hexdigest(), contents

    def upload(self, path: Path) -> str:
        """Put a file or a folder at the top of the bucket, and return its URL."""
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self.put(file.relative_to(path.parent).as_posix(), file.read_bytes())
        return f"s3://{BUCKET}/{path.name}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: ObjectStore

    def log_message(self, *_) -> None:
        pass

    def do_GET(self) -> None:
        store, address = self.server, urlsplit(self.path)
        key, query = unquote(address.path)[len(BUCKET) + 2 :], dict(parse_qsl(address.query, True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        method = "LIST" if "list-type" in query else self.command
        method = "COPY" if "x-amz-copy-source" in self.headers else method
        with store.lock:
            store.under_way += 1
            store.log.append(request := Request(method, key, store.under_way))
        time.sleep(store.delay)
        with store.lock:
            store.under_way -= 1
            refused = store.refuses(request)
            status, answer, headers = (
                _error(403, "AccessDenied") if refused else self._answer(method, key, query, body)
            )
        self.send_response_only(status)
        for header in {"Content-Length": len(answer), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if method != "HEAD":
            request.sent = len(answer)
            self.wfile.write(answer)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _answer(self, method: str, key: str, query: dict, body: bytes) -> tuple[int, bytes, dict]:
        store = self.server
        if method == "LIST":
            return 200, self._listing(query).encode(), {}
        if query.keys() & {"uploads", "uploadId"}:
            return 200, self._upload_in_parts(method, key, query, body), {"ETag": "part"}
        if method == "PUT":
            store.put(key, body)
            return 200, b"", {"ETag": store.tags[key]}
        if method in ("POST", "DELETE"):
            for one in re.findall("<Key>(.*?)</Key>", body.decode()) or [key]:
                store.objects.pop(unescape(one), None)
            return 200, b"<DeleteResult/>", {}
        if not key:
            return 200, b"", {}
        if key not in store.objects:
            return _error(404, "NoSuchKey")
        contents, headers = memoryview(store.objects[key]), {"ETag": store.tags[key]}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, contents, headers
        if not span[1]:
            return 206, contents[-int(span[2]) :], headers
        return 206, contents[int(span[1]) : int(span[2] or len(contents)) + 1], headers

    def _upload_in_parts(self, method: str, key: str, query: dict, body: bytes) -> bytes:
        parts = self.server.parts
        if "uploads" in query:
            parts[key] = {}
        elif method == "PUT":
            parts[key][int(query["partNumber"])] = body
        elif method == "POST":
            self.server.put(key, b"".join(part for _, part in sorted(parts.pop(key).items())))
        return b"<Result><UploadId>1</UploadId></Result>"

    def _listing(self, query: dict) -> str:
        store, prefix, entries = self.server, query.get("prefix", ""), {}
        for key in sorted(key for key in store.objects if key.startswith(prefix)):
            name, slash, _ = key[len(prefix) :].partition("/")
            if slash and query.get("delimiter"):
                folder = f"{prefix}{name}/"
                entries[folder] = (
                    f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>"
                )
            else:
                about = f"<Size>{len(store.objects[key])}</Size><ETag>{store.tags[key]}</ETag>"
                entries[key] = f"<Contents><Key>{escape(key)}</Key>{about}</Contents>"
        start = int(query.get("continuation-token", 0))
        stop = start + int(query.get("max-keys", _PAGE))
        page = list(entries.values())[start:stop]
        more = (
            f"<IsTruncated>true</IsTruncated><NextContinuationToken>{stop}</NextContinuationToken>"
        )
        return f"<ListBucketResult>{more * (stop < len(entries))}{''.join(page)}</ListBucketResult>"


def _error(status: int, code: str) -> tuple[int, bytes, dict]:
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), {}
