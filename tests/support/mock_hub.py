"""A model hub on loopback. It serves one repository, tiny/model, from a folder for each commit."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NAME = "tiny/model"
FIRST, SECOND = "1" * 40, "2" * 40
GATED, SILENT = "gated", "silent"


class MockHub(ThreadingHTTPServer):
    def __init__(self, commits):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs = commits, {"main": FIRST}
        self.faults = {}  # by file, or "*": a status, GATED or SILENT
        self.is_mirror = False  # then a 404 has none of the hub's headers
        self.requests = []  # (revision, file)
        self.url, self.closing = f"http://127.0.0.1:{self.server_port}", threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        """From now on there is no network."""
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        repository, resolves, rest = unquote(self.path).lstrip("/").partition("/resolve/")
        revision, _, file = rest.partition("/")
        hub.requests.append((revision, file))
        commit, fault = hub.refs.get(revision, revision), hub.faults.get(file, hub.faults.get("*"))
        if fault == SILENT:
            hub.closing.wait()
        elif fault:
            self.answer(*((401, {"X-Error-Code": "GatedRepo"}) if fault == GATED else (fault, {})))
        elif listed := re.match(rf"/api/models/{NAME}/tree/(\w+)", self.path):
            folder = hub.commits[listed[1]]
            paths = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            files = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in paths]
            self.answer(200, {}, json.dumps(files).encode())
        elif not resolves:
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        elif repository != NAME:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif commit not in hub.commits:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif (path := hub.commits[commit] / file).is_file():
            body = path.read_bytes()
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)
        else:
            self.answer(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
