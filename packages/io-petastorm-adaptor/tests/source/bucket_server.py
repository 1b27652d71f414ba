"""A read-only mock of S3, GCS or a web server, on loopback. Its buckets are directories."""

import contextlib
import email.utils
import http.server
import json
import multiprocessing
import threading
import time
from bisect import bisect_right
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from pyarrow import fs

MAX_KEYS = 1_000
GCS_API = "/storage/v1/b/"
INVALID_RANGE_MESSAGE = "The requested range is not satisfiable"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        self.close_connection = server.closed
        if server.closed:
            return
        server.requests.append((self.command, self.path))
        time.sleep(server.latency)
        path, query = server.root / unquote(url.path).strip("/"), dict(parse_qsl(url.query))
        if status := server.refuse(self.command, self.path):
            self.send_headers(status, 0)
        elif url.path.startswith(GCS_API):
            self.handle_gcs_request(url.path.removeprefix(GCS_API), query)
        elif "list-type" in query:
            self.send_text(self.format_listing(path, query))
        elif path.is_file():
            self.send_file(path)
        else:
            self.send_headers(404, 0)

    do_HEAD = do_GET

    def send_headers(self, status, length, headers=()):
        self.send_response(status)
        for name, value in [("Content-Length", length), *headers]:
            self.send_header(name, value)
        self.end_headers()

    def send_text(self, text, status=200):
        self.send_headers(status, len(text.encode()))
        self.wfile.write(text.encode())

    def handle_gcs_request(self, path, query):
        name, _, key = path.partition("/o/")
        bucket = self.server.root / name.removesuffix("/o")

        def describe(file):
            stat = file.stat()
            updated = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(stat.st_mtime))
            names = {"bucket": bucket.name, "name": file.relative_to(bucket).as_posix()}
            times = {"timeCreated": updated, "updated": updated}
            return names | times | {"size": stat.st_size, "generation": 1}

        if not bucket.is_dir() or (key and not (bucket / unquote(key)).is_file()):
            self.send_headers(404, 0)
        elif query.get("alt") == "media":
            self.send_file(bucket / unquote(key))
        elif key:
            self.send_text(json.dumps(describe(bucket / unquote(key))))
        else:
            prefix, response = query.get("prefix", ""), {"name": name, "items": [], "prefixes": []}
            for item in (describe(file) for file in sorted(bucket.rglob("*")) if file.is_file()):
                end = "delimiter" in query and item["name"].find("/", len(prefix)) + 1
                field, entry = ("prefixes", item["name"][:end]) if end else ("items", item)
                if item["name"].startswith(prefix) and entry not in response[field]:
                    response[field].append(entry)
            self.send_text(json.dumps(response))

    def send_file(self, path):
        stat, range_header = path.stat(), self.headers.get("Range")
        first, last = (range_header or "0-").removeprefix("bytes=").split("-")
        span = (
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        )
        start, stop, _ = span.indices(stat.st_size)
        if range_header and start >= stat.st_size:
            self.send_text(
                format_element(
                    "Error",
                    format_element("Code", "InvalidRange")
                    + format_element("Message", INVALID_RANGE_MESSAGE),
                ),
                416,
            )
            return
        headers = [
            ("Content-Range", f"bytes {start}-{stop - 1}/{stat.st_size}"),
            ("Last-Modified", email.utils.formatdate(stat.st_mtime, usegmt=True)),
            ("ETag", f'"{stat.st_mtime_ns}"'),
        ]
        self.send_headers(206 if range_header else 200, stop - start, headers)
        if self.command == "GET" and stop > start:
            self.server.sent.append(stop - start)
            time.sleep((stop - start) / self.server.bytes_a_second)
            with path.open("rb") as file, contextlib.suppress(ConnectionError):
                self.connection.sendfile(file, start, stop - start)

    def format_listing(self, bucket, query):
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        if (bucket, prefix) not in self.server.listings:
            files = filter(type(bucket).is_file, (bucket / prefix.rpartition("/")[0]).rglob("*"))
            keys = (file.relative_to(bucket).as_posix() for file in files)
            self.server.listings[bucket, prefix] = sorted(k for k in keys if k.startswith(prefix))
        keys = self.server.listings[bucket, prefix]
        if query.get("delimiter"):
            ends = (key.find("/", len(prefix)) + 1 for key in keys)
            keys = sorted({key[: end or None] for key, end in zip(keys, ends, strict=True)})
        remaining_keys = keys[bisect_right(keys, after) :]
        page = remaining_keys[: min(int(query.get("max-keys", MAX_KEYS)), MAX_KEYS)]
        parts = [
            format_element("KeyCount", len(page)),
            format_element("IsTruncated", str(page != remaining_keys).lower()),
        ]
        if page != remaining_keys:
            parts.append(format_element("NextContinuationToken", escape(page[-1])))
        for key in page:
            if key.endswith("/"):
                parts.append(
                    format_element("CommonPrefixes", format_element("Prefix", escape(key)))
                )
                continue
            stat = (bucket / key).stat()
            modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(stat.st_mtime))
            fields = {"Key": escape(key), "Size": stat.st_size, "LastModified": modified}
            fields["ETag"] = f'"{stat.st_mtime_ns}"'
            parts.append(
                format_element("Contents", "".join(map(format_element, fields, fields.values())))
            )
        return format_element("ListBucketResult", "".join(parts))


def format_element(name, contents):
    return f"<{name}>{contents}</{name}>"


class BucketServer(http.server.ThreadingHTTPServer):
    """Delays each request by `latency`, and fails it if `refuse(method, path)` returns a status."""

    request_queue_size = 512

    def __init__(self, root, port=0, *, latency=0, bytes_a_second=float("inf"), refuse=None):
        super().__init__(("127.0.0.1", port), Handler)
        self.root, self.latency, self.bytes_a_second = root, latency, bytes_a_second
        self.refuse = refuse or (lambda method, path: None)
        self.address = f"127.0.0.1:{self.server_port}"
        self.requests, self.sent, self.listings, self.closed = [], [], {}, False

    def s3(self):
        """Return a client for this server. It requires AWS_EC2_METADATA_DISABLED=true."""
        single_attempt = fs.AwsStandardS3RetryStrategy(max_attempts=1)
        options = {"region": "us-east-1", "scheme": "http", "endpoint_override": self.address}
        return fs.S3FileSystem(anonymous=True, retry_strategy=single_attempt, **options)


def wait_until(condition, timeout_seconds=100):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was false for {timeout_seconds} s"
        time.sleep(0.005)


@contextlib.contextmanager
def serve_buckets(*args, **options):
    with BucketServer(*args, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closed = True
            server.shutdown()


@contextlib.contextmanager
def serve_buckets_in_fork(*args, **options):
    """Serve from another process: pyarrow's GCS client makes requests while it holds the GIL."""
    with BucketServer(*args, **options) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield server
        finally:
            process.kill()
            process.join()
