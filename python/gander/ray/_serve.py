"""A Ray Serve application: a gateway in front of replicas of `gander serve`.

Each replica is a deployment of its own. Among the replicas of one deployment, Ray keeps a session
in place by hashing their ids. A restart changes an id, and so would move conversations away from
replicas that are well."""

import asyncio
import ctypes
import json
import os
import re
import signal
import sys
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from yarl import URL

from gander._ffi import PROGRAM

Headers = list[tuple[str, str]]

PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Call:
    method: str
    target: str  # The path and query, as the client encoded them.
    headers: Headers
    body: bytes


@dataclass(frozen=True)
class Head:
    status: int
    headers: Headers


class Replica:
    """One `gander serve`, on the loopback of whichever node Ray chose, and the way in to it."""

    # Ray awaits this on the thread of its event loop. That thread lasts as long as the replica,
    # which matters because a child is told of its parent thread's death, not of the process's.
    async def __init__(self, arguments: list[str], api_key: str | None) -> None:  # type: ignore[misc]
        prctl = ctypes.CDLL(None).prctl
        self._process = await asyncio.create_subprocess_exec(
            PROGRAM,
            *("serve", "--host", "127.0.0.1", "--port", "0", *arguments),
            env=os.environ | ({"GANDER_API_KEY": api_key} if api_key else {}),
            stderr=asyncio.subprocess.PIPE,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        assert self._process.stderr
        self._log = self._process.stderr
        self._url = await self._await_address()
        self._logging = asyncio.create_task(self._copy_log())
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
        )

    async def _await_address(self) -> str:
        said = ""
        async for line in self._log:
            said += line.decode(errors="replace")
            if ready := re.search(r"^listening on (\S+)$", said, re.MULTILINE):
                return ready[1]
        raise RuntimeError(said.strip() or f"gander serve ended with {await self._process.wait()}")

    async def _copy_log(self) -> None:
        async for line in self._log:
            sys.stderr.write(line.decode(errors="replace"))

    async def answer(self, call: Call) -> AsyncIterator[Head | bytes]:
        """The head, and then the body as it comes. Cancelling this frees the request's slot."""
        url = URL(self._url + call.target, encoded=True)
        async with self._client.request(
            call.method, url, headers=call.headers, data=call.body or None, allow_redirects=False
        ) as response:
            yield Head(response.status, list(response.headers.items()))
            async for chunk in response.content.iter_any():
                yield chunk

    async def check_health(self) -> None:
        if self._process.returncode is not None:
            raise RuntimeError(f"gander serve ended with {self._process.returncode}")

    async def __del__(self) -> None:
        """Ray awaits this too. SIGTERM lets the server finish writing its cache."""
        if hasattr(self, "_client"):
            await self._client.close()
            if self._process.returncode is None:
                self._process.terminate()
                await self._process.wait()


PROMPT_HEAD = 256  # Characters or ids of a bare prompt.


def _parse(body: bytes) -> dict[str, Any]:
    """The fields of a request. If it is not JSON it has none, and a replica will say why."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _text(content: object) -> str:
    """Clients move cache marks from turn to turn, and turn a string into blocks to hold one."""
    if isinstance(content, list):
        return "".join(str(block.get("text", "")) for block in content if isinstance(block, dict))
    return str(content)


def _opening(fields: dict[str, Any]) -> str:
    """Leaves out the system prompt, which many conversations share, and which may hold the time."""
    turns = fields.get("messages", fields.get("input"))
    if isinstance(turns, list):
        asked = (turn for turn in turns if isinstance(turn, dict) and turn.get("role") == "user")
        return _text(next(asked, {}).get("content"))
    if isinstance(turns, str):
        return turns
    prompt = fields.get("prompt")
    return str(prompt[:PROMPT_HEAD]) if isinstance(prompt, str | list) else ""


def _home(session: str | None, fields: dict[str, Any], n_replicas: int) -> int:
    """The replica that holds a conversation, which is known by the part that stays as it grows."""
    key = str(session or fields.get("prompt_cache_key") or _opening(fields))
    return zlib.crc32(key.encode(errors="surrogatepass")) % n_replicas


# They describe one connection, or are set anew by Ray's proxy.
UNFORWARDED = {"connection", "content-length", "date", "expect", "keep-alive", "transfer-encoding"}
# The replicas have their own queues, and refuse with 503 in each API's own form.
MOST_REQUESTS = 4096


def _forwarded(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in UNFORWARDED]


def _refusal(status: int, kind: str, message: str) -> Response:
    """In a shape that both OpenAI's and Anthropic's clients read."""
    return JSONResponse({"type": "error", "error": {"type": kind, "message": message}}, status)


async def _chunks(reply: Any) -> AsyncIterator[bytes]:
    try:
        async for chunk in reply:
            yield chunk
    finally:
        reply.cancel()


class Gateway:
    def __init__(self, replicas: list[Any], max_body: int) -> None:
        self._replicas = [replica.options(stream=True) for replica in replicas]
        self._max_body = max_body

    async def __call__(self, request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_body:
                message = f"the request has over {self._max_body} bytes; raise max_body"
                return _refusal(413, "request_too_large", message)
        path = request.scope["raw_path"].removeprefix(request.scope["root_path"].encode()).decode()
        query = request.scope["query_string"].decode()
        target = (path or "/") + (f"?{query}" if query else "")
        call = Call(request.method, target, _forwarded(request.headers.items()), bytes(body))

        fields = _parse(call.body)
        count = len(self._replicas)
        home = _home(request.headers.get("x-session-id"), fields, count)
        # A state's id does not say where it is, but only one replica knows it.
        names_state = fields.get("state") is not None or path.startswith("/v1/states/")
        return await self._ask(
            [(home + i) % count for i in range(count if names_state else 1)], call
        )

    async def _ask(self, candidates: list[int], call: Call) -> Response:
        index, *others = candidates
        reply = self._replicas[index].answer.remote(call)
        try:
            head = await anext(reply)
        except (RayError, RayServeException):
            return _refusal(503, "overloaded_error", f"replica {index} has failed; try again")
        except BaseException:
            reply.cancel()
            raise
        if head.status == 404 and others:
            reply.cancel()
            return await self._ask(others, call)
        headers = dict(_forwarded(head.headers)) | {"X-Gander-Replica": str(index)}
        return StreamingResponse(_chunks(reply), head.status, headers)


def _flags(options: dict[str, object]) -> Iterator[str]:
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name == "image_pixels" and isinstance(value, list | tuple):  # As `load` takes it.
            value = ",".join(map(str, value))
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is True:
                yield flag
            elif item is not False and item is not None:
                yield from (flag, str(item))


def application(
    model: str | os.PathLike[str],
    *,
    replicas: int,
    threads: int = 1,
    gpus: float = 0,
    api_key: str | None = None,
    max_body: int = 256 << 20,
    **options: object,
) -> Any:
    """An application for `ray.serve.run`, with all the routes of `gander serve`.

    `options` are that command's: `cache_dir="x"` is `--cache-dir x`, True is a bare flag, and a
    list repeats one. A conversation stays on one replica, also while others fail and restart."""
    if replicas < 1:
        raise ValueError(f"replicas is {replicas}, but must be at least 1")
    if {"host", "port"} & options.keys():
        raise ValueError("Ray Serve listens for the replicas; give host and port to serve.start")
    arguments = [os.fspath(model), *_flags({"threads": threads, "max_body": max_body} | options)]
    replica = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": threads, "num_gpus": gpus},
        max_ongoing_requests=MOST_REQUESTS,
        health_check_period_s=2,
    )
    gateway = serve.deployment(
        Gateway, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=MOST_REQUESTS * replicas
    )
    bound = [replica.options(name=f"replica-{i}").bind(arguments, api_key) for i in range(replicas)]
    return gateway.bind(bound, max_body)
