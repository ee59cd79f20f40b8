"""A Ray Serve application: a gateway in front of replicas of `gander serve`.

Each replica is a deployment of its own. Among the replicas of one deployment, Ray keeps a session
in place by hashing their ids. A restart changes an id, and so would move conversations away from
replicas that are well."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from gander.ray import _conversation
from gander.ray._replica import Call, Headers, Replica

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

        fields = _conversation.parse(call.body)
        count = len(self._replicas)
        home = _conversation.home(request.headers.get("x-session-id"), fields, count)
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
