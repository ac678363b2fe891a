"""A Hugging Face hub on loopback, with an empty cache, that the real client talks to."""

import json
import re
import shutil
import threading
from contextlib import contextmanager
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", cache
        self.commits, self.refs = {}, {}  # by (repo, commit) and (repo, branch or tag)
        self.requests = []
        self.gated = set()
        self.fault = None  # "silent", or a status for every request
        self.ranges = True
        self.closing = threading.Event()

    def publish(self, name, files=(), like=None, ref="main"):
        """Add a commit with the files of the folder `like`, and `files`. Returns the repo's name."""
        paths = filter(lambda path: path.is_file(), like.rglob("*")) if like else ()
        held = {path.relative_to(like).as_posix(): path.read_bytes() for path in paths}
        for path, content in dict(files).items():
            held[path] = (content if isinstance(content, str) else json.dumps(content)).encode()
        commit = sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[name, commit], self.refs[name, ref] = held, commit
        return name

    @property
    def fetched(self):
        """The files that are in the cache, each after its repo's name."""
        return {
            f"{name}/{path}"
            for (name, commit), files in self.commits.items()
            for path in files
            if (self.cache / f"models--{name.replace('/', '--')}" / "snapshots" / commit / path).exists()
        }

    def forget_listings(self):
        """Leave the cache as a client does that fetches single files."""
        from huggingface_hub._tree_cache import _IN_MEMORY_TREE_CACHE

        _IN_MEMORY_TREE_CACHE.clear()
        for folder in self.cache.glob("*/trees"):
            shutil.rmtree(folder)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.fault == "silent":
            return hub.closing.wait()
        if hub.fault:
            return self.reply(hub.fault, headers={"Retry-After": 240})
        if not (route := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.reply(404)
        name, kind, revision = route[1], route[2], unquote(route[3] or "main")
        if not any(name == known for known, _ in hub.commits):
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get((name, revision), revision)
        if (files := hub.commits.get((name, commit))) is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            return self.send_file(name, commit, unquote(route[4]))
        tree = [
            {"type": "file", "path": x, "size": len(held), "oid": sha1(held).hexdigest()}
            for x, held in files.items()
        ]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        return self.reply(200, json.dumps(tree if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def send_file(self, name, commit, path):
        hub, headers = self.server, {"X-Repo-Commit": commit}
        if name in hub.gated:  # as on the real hub, its listing is public
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if (held := hub.commits[name, commit].get(path)) is None:
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{sha256(held).hexdigest()}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = held[int(span[1]) : int(span[2]) + 1]
            return self.reply(206, part, headers) if hub.ranges else self.reply(416)
        return self.reply(200, held, headers)


@contextmanager
def mock_hub(cache):
    """While it lasts, this process and those that it starts use no other hub and no other cache."""
    with MockHub(cache) as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": 0}.items():
            patch.setenv(name, str(value))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        # transformers keeps one client, with the endpoint that was set when it was made.
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


@pytest.fixture
def fake_hub(base, tmp_path):
    """It holds the test module's `base` as org/base."""
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish("org/base", {"generation_config.json": {}, "trainer_state.json": {}}, like=base)
        yield hub
