"""A Hugging Face hub on loopback with one repository, for the real huggingface_hub client."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "own/model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # contents by path, in listing order
        self.errors = {}  # (status, X-Error-Code) by a substring of the request path
        self.requests = []  # (method, path)

    @property
    def commit(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()

    def get_downloaded_files(self):
        downloads = (path for method, path in self.requests if method == "GET")
        return sorted(path.split("/", 5)[5] for path in downloads if "/resolve/" in path)

    def build_response(self, path):
        """Return the status, the X-Error-Code header and the body."""
        for substring, (status, error_code) in self.errors.items():
            if substring in path:
                return status, error_code, b""
        if f"/{REPOSITORY}/" not in f"{path}/":
            return 404, "RepoNotFound", b""
        if "/resolve/" in path:
            content = self.files.get(path.split("/", 5)[5])
            return (404, "EntryNotFound", b"") if content is None else (200, "", content)
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": _compute_hash(content)}
            for name, content in self.files.items()
        ]
        body = tree if "/tree/" in path else {"id": REPOSITORY, "sha": self.commit}
        return 200, "", json.dumps(body).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        status, error_code, body = self.server.build_response(path)
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", _compute_hash(body))
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


def _compute_hash(content):
    return hashlib.sha1(content).hexdigest()
