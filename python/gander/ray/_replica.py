"""One `gander serve`, on the loopback of whichever node Ray chose, and the way in to it."""

import asyncio
import ctypes
import os
import re
import signal
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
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
