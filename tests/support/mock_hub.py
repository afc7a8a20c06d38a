"""As much of the Hugging Face hub as its client needs, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_test"
_API = re.compile(r"/api/models/([^/]+/[^/]+|[^/]+)(?:/(revision|tree|refs)(?:/([^/]+))?)?")
_FILE = re.compile(r"/(.+?)/resolve/([^/]+)/(.+)")


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class MockHub(ThreadingHTTPServer):
    """`downloads` lists the files that were sent whole, and `requests` counts all that was asked."""

    request_queue_size = 64  # the client connects from many threads, and one that finds no room waits a second

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.gated, self.private, self.broken = set(), set(), set()
        self.serves_ranges = True
        self.downloads, self.requests = [], 0

    def publish(self, repository, files, branch="main"):
        commit = sha1(repr([repository, {name: sha1(data) for name, data in files.items()}]).encode())
        self.commits[commit] = files
        self.branches.setdefault(repository, {}).update({branch: commit, commit: commit})

    def handle_error(self, request, client_address):
        """A client may hang up on a file that it did not want whole."""


@contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests += 1
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        if not api and not file:
            return self.answer(404, b"")
        repository, revision = (api[1], api[3] or "main") if api else (file[1], file[2])
        is_allowed = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repository not in hub.branches or (repository in hub.private and not is_allowed):
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        commit = hub.branches[repository].get(unquote(revision))
        if commit is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if api and api[2] == "refs":
            named = [(name, at) for name, at in hub.branches[repository].items() if name != at]
            branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": at} for name, at in named]
            return self.answer(200, json.dumps({"branches": branches, "converts": [], "tags": []}).encode())
        if api and api[2] == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": sha1(data)} for name, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if api:
            return self.answer(200, json.dumps({"id": repository, "sha": commit}).encode())
        if repository in hub.gated and not is_allowed:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        return self.send_file(unquote(file[3]), files, commit)

    do_HEAD = do_GET

    def send_file(self, name, files, commit):
        hub = self.server
        if name not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sha1(files[name])}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.serves_ranges:
            return self.answer(206, files[name][int(wanted[1]) : int(wanted[2]) + 1], headers)
        if self.command == "GET" and name in hub.broken:
            return self.answer(403, b"")
        if self.command == "GET" and not wanted:
            hub.downloads.append(name)
        return self.answer(200, files[name], headers)

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
