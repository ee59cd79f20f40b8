"""A Hugging Face hub on loopback, with faults on request.

Like the real one, it sends large files from another origin and small ones by a relative redirect.
"""

import contextlib
import hashlib
import json
import re
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

LARGE_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pth", ".model", ".onnx")


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # Decoded, with the query. Those to the storage server begin with /storage/.
    headers: dict[str, str]  # Names are in lower case.


@dataclass(frozen=True)
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    cut_at: int | None = None  # Hang up after this many bytes of the body,
    stall: bool = False  # or instead pause there until MockHub.resume().


@dataclass
class Fault:
    pattern: str
    change: Callable[[Reply], Reply]
    times: float


def git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def etag(path: str, content: bytes) -> str:
    """The name of a file's blob in the cache."""
    large = path.endswith(LARGE_SUFFIXES)
    return hashlib.sha256(content).hexdigest() if large else git_hash(content)


def refusal(status: int, code: str) -> Reply:
    return Reply(status, {"X-Error-Code": code})


def json_reply(value: object, headers: dict[str, str] | None = None) -> Reply:
    body = json.dumps(value).encode()
    return Reply(200, {"Content-Type": "application/json", **(headers or {})}, body)


def content_reply(request: Request, content: bytes, headers: dict[str, str]) -> Reply:
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if not wanted:
        return Reply(200, headers, content)
    start, size = int(wanted[1]), len(content)
    if start >= size:
        return Reply(416)
    end = min(int(wanted[2] or size) + 1, size)
    return Reply(
        206, {**headers, "Content-Range": f"bytes {start}-{end - 1}/{size}"}, content[start:end]
    )


def tree_entry(path: str, content: bytes) -> dict[str, object]:
    entry: dict[str, object] = {"type": "file", "path": path, "size": len(content)}
    if not path.endswith(LARGE_SUFFIXES):
        return entry | {"oid": git_hash(content)}
    lfs = {"oid": etag(path, content), "size": len(content), "pointerSize": 134}
    return entry | {"oid": git_hash(json.dumps(lfs).encode()), "lfs": lfs}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # Clients under test hang up at any time.
            super().handle()

    def do_GET(self) -> None:
        hub = self.server.hub
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = hub.answer(Request(self.command, unquote(self.path), headers), self.path)
        self.send_response(reply.status)
        for name, value in {"Content-Length": str(len(reply.body)), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(reply.body[: reply.cut_at])
        if reply.stall:
            hub.stalled.set()
            hub.resumed.wait()
            self.wfile.write(reply.body[reply.cut_at :])
        self.close_connection |= reply.cut_at is not None

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass


class MockHub:
    """Serves while its `with` block lasts; over TLS if given a file with a certificate and key."""

    def __init__(self, cache: Path, certificate: Path | None = None) -> None:
        self.cache = Path(cache)
        self.requests: list[Request] = []
        self.page_size = 1000
        self.gated: dict[str, str] = {}  # The token that opens each gated repository.
        self.expired: set[str] = set()  # Tokens with which every request is refused.
        self.stalled = threading.Event()
        self.resumed = threading.Event()
        self._certificate = certificate
        self._heads: dict[tuple[str, str], str] = {}  # By repository and branch.
        self._commits: dict[str, dict[str, bytes]] = {}
        self._faults: list[Fault] = []
        self._lock = threading.Lock()
        self._servers: list[ThreadingHTTPServer] = []

    def __enter__(self) -> "MockHub":
        self.url, self.storage_url = self._serve(), self._serve()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def env(self) -> dict[str, str]:
        home = self.cache.with_name(self.cache.name + "-home")
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "HUGGING_FACE_HUB_TOKEN": "",
            "HF_TOKEN_PATH": str(home / "token"),
            "no_proxy": "127.0.0.1",
        }

    def add(self, repo: str, files: dict[str, bytes], branch: str = "main") -> Path:
        """Makes `files` a branch of the repository. Returns where its snapshot would be."""
        contents = [(path, git_hash(content)) for path, content in sorted(files.items())]
        commit = git_hash(repr((repo, contents)).encode())
        self._heads[repo, branch] = commit
        self._commits[commit] = dict(files)
        return self.cache / f"models--{repo.replace('/', '--')}" / "snapshots" / commit

    def alter(
        self, pattern: str, change: Callable[[Reply], Reply], times: float = float("inf")
    ) -> None:
        """Passes the next replies to paths in which `pattern` is found through `change`."""
        self._faults.append(Fault(pattern, change, times))

    def fault(self, pattern: str, times: float = float("inf"), **fields: object) -> None:
        """The same, for a change that sets some fields of the Reply."""
        self.alter(pattern, lambda reply: replace(reply, **fields), times)

    def resume(self) -> None:
        self.resumed.set()

    def stop(self) -> None:
        self.resume()
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def answer(self, request: Request, target: str) -> Reply:
        with self._lock:
            self.requests.append(request)
            reply = self._route(request, target)
            for fault in self._faults:
                if fault.times > 0 and re.search(fault.pattern, request.path):
                    fault.times -= 1
                    return fault.change(reply)
            return reply

    def _serve(self) -> str:
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        self._servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"{'https' if self._certificate else 'http'}://127.0.0.1:{server.server_port}"

    def _route(self, request: Request, target: str) -> Reply:
        url = urlsplit(target)
        route = re.fullmatch(
            r"(?:/api/models|/api/resolve-cache|/storage)?/([^/]+/[^/]+)"
            r"(?:/(revision|tree|resolve|content)/([^/]+)(?:/(.+))?)?",
            url.path,
        )
        if not route or (route[1], "main") not in self._heads:
            return refusal(401, "RepoNotFound")
        repo, action, revision, path = (part and unquote(part) for part in route.groups())
        commit = self._heads.get((repo, revision or "main"), revision)
        if commit not in self._commits:
            return refusal(404, "RevisionNotFound")
        token = request.headers.get("authorization")
        if token and token.removeprefix("Bearer ") in self.expired:
            return Reply(401)
        barred = repo in self.gated and token != f"Bearer {self.gated[repo]}"
        if action in (None, "revision"):
            return json_reply({"id": repo, "sha": commit})
        if action == "tree":
            return self._tree(repo, commit, int(parse_qs(url.query).get("cursor", [0])[0]), barred)
        if barred and action == "resolve":
            return refusal(403 if token else 401, "GatedRepo")
        if path not in self._commits[commit]:
            return refusal(404, "EntryNotFound")
        content = self._commits[commit][path]
        tag = f'"{etag(path, content)}"'
        if action == "content":
            return content_reply(request, content, {"X-Repo-Commit": commit, "ETag": tag})
        large = path.endswith(LARGE_SUFFIXES)
        place = f"{self.storage_url}/storage" if large else "/api/resolve-cache"
        headers = {
            "Location": f"{place}/{repo}/content/{commit}/{quote(path)}",
            "X-Repo-Commit": commit,
            "X-Linked-Etag": tag,
            "X-Linked-Size": str(len(content)),
        }
        return Reply(302 if large else 307, headers, b"Redirecting")

    def _tree(self, repo: str, commit: str, start: int, masked: bool) -> Reply:
        files = self._commits[commit]
        folders = sorted({path.rpartition("/")[0] for path in files} - {""})
        entries = [{"type": "directory", "path": path, "oid": commit} for path in folders]
        entries += [tree_entry(path, content) for path, content in files.items()]
        for entry in entries:
            if masked and "lfs" in entry:
                entry["lfs"]["oid"] = "*" * 64
        end = start + self.page_size
        link = (
            f'<{self.url}/api/models/{repo}/tree/{commit}?recursive=true&cursor={end}>; rel="next"'
        )
        return json_reply(entries[start:end], {"Link": link} if end < len(entries) else {})
