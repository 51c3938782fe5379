"""A stand-in for the Hugging Face Hub on 127.0.0.1: the routes that models and data sets use, and faults."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MEMBER = "hf_memberSecret"  # may read everything
STRANGER = "hf_strangerSecret"  # valid, but with no access to gated or private repositories

_REPO = "(?P<repo>(datasets/)?[^/]+/[^/]+)"
_API = re.compile(rf"/api/(models/)?{_REPO}/(?P<route>revision|tree)/(?P<revision>[^/]+)(/(?P<folder>.+))?")
_ACCESS = re.compile(rf"/api/{_REPO}/(?P<route>auth-check)")
_INFO = re.compile(r"/api/(?P<repo>datasets/[^/]+/[^/]+)(?P<route>)")
_FILE = re.compile(rf"/{_REPO}/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<name>.+)")


@dataclass
class Repo:
    access: str = "public"  # or "gated", "private"
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".pth", ".gguf", ".onnx", ".parquet"))


def digest(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class HubServer(ThreadingHTTPServer):
    """Large files redirect to /cdn/ on `cdn`: this server, or a second one to play another host."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cdn = self
        self.repos = {}
        self.blobs = {}
        self.requests = []  # (method, path, headers)
        self.sent = {}  # file name -> bytes of it served
        self.status = None  # answer everything with this status and a web page
        self.cuts = []  # for each coming request for a large file, the bytes sent before hanging up
        self.honour_ranges = True
        self.corrupt = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that hangs up is part of the tests."""

    def publish(self, name, files, ref="main", access="public", card=None):
        """Add a commit that holds these files, point the ref at it, and return its hash.

        A data set's name starts with datasets/. `card` becomes the front matter of its README.
        """
        if card:  # Front matter is YAML, of which JSON is a part.
            files = files | {"README.md": f"---\n{json.dumps(card)}\n---\n".encode()}
        repo = self.repos.setdefault(name, Repo(access))
        digests = {path: digest(path, data) for path, data in files.items()}
        commit = hashlib.sha1(json.dumps(digests, sort_keys=True).encode()).hexdigest()
        repo.commits[commit], repo.refs[ref] = dict(files), commit
        self.cdn.blobs |= {digests[path]: (path, data) for path, data in files.items()}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path, self.headers))
        if hub.status:
            return self.reply(hub.status, b"<html>Not the Hub</html>")
        if path.startswith("/cdn/"):
            return self.send_file(*hub.blobs[path.removeprefix("/cdn/")])
        match = (
            _API.fullmatch(path) or _ACCESS.fullmatch(path) or _INFO.fullmatch(path) or _FILE.fullmatch(path)
        )
        if not match:
            return self.reply(404)

        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", MEMBER, STRANGER):
            return self.reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        repo = hub.repos.get(match["repo"])
        if repo is None or (repo.access == "private" and token != MEMBER):
            return self.refuse(404 if token else 401, "RepoNotFound")
        if repo.access == "gated" and token != MEMBER and match["route"] in ("resolve", "auth-check"):
            return self.refuse(403 if token else 401, "GatedRepo")
        revision = unquote(match.groupdict().get("revision", "main"))
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            return self.refuse(404, "RevisionNotFound")

        files = repo.commits[commit]
        if match["route"] == "auth-check":
            return self.reply(200)
        if match["route"] in ("revision", ""):
            info = {
                "id": match["repo"].removeprefix("datasets/"),
                "sha": commit,
                "gated": repo.access == "gated",
            }
            return self.reply(200, json.dumps(info).encode())
        if match["route"] == "tree":
            folder = unquote(match["folder"]) + "/" if match["folder"] else ""
            entries = self.tree(files, folder, recursive="recursive=true" in self.path.lower())
            if folder and not entries:
                return self.refuse(404, "EntryNotFound")
            return self.reply(200, json.dumps(entries).encode())
        if (name := unquote(match["name"])) not in files:
            return self.refuse(404, "EntryNotFound")
        etag = digest(name, files[name])
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": etag, "X-Linked-Size": len(files[name])}
        if is_large(name):
            return self.reply(302, headers=headers | {"Location": f"{hub.cdn.url}/cdn/{etag}"})
        return self.send_file(name, files[name], headers)

    do_HEAD = do_GET

    def tree(self, files, folder, recursive):
        """The entries of the files and folders under a folder, whose name is empty or ends in a slash."""
        folders = sorted({name[:index] for name in files for index, mark in enumerate(name) if mark == "/"})
        entries = [{"type": "directory", "path": name, "oid": digest("", b"")} for name in folders]
        entries += [self.entry(name, data) for name, data in files.items()]
        inside = [entry for entry in entries if entry["path"].startswith(folder)]
        return [entry for entry in inside if recursive or "/" not in entry["path"].removeprefix(folder)]

    def entry(self, name, data):
        entry = {"type": "file", "path": name, "size": len(data), "oid": digest("", data)}
        if is_large(name):
            entry["lfs"] = {"oid": digest(name, data), "size": len(data), "pointerSize": 130}
        return entry

    def send_file(self, name, data, headers=None):
        hub, status, limit = self.server, 200, None
        if (wanted := self.headers.get("Range")) and hub.honour_ranges:
            first, _, last = wanted.removeprefix("bytes=").partition("-")
            data = data[int(first) : int(last) + 1 if last else None]
            status = 206
        if self.command == "GET":
            if is_large(name):
                limit = hub.cuts.pop(0) if hub.cuts else None
                data = data[::-1] if hub.corrupt else data
            hub.sent[name] = hub.sent.get(name, 0) + len(data[:limit])
        self.reply(status, data, headers, limit)

    def refuse(self, status, code):
        self.reply(status, headers={"X-Error-Code": code})

    def reply(self, status, body=b"", headers=None, limit=None):
        self.send_response(status)
        always = {"Content-Length": len(body), "X-HF-Warning": f"{self.server.url}; A notice from the Hub"}
        for key, value in (always | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:limit])
