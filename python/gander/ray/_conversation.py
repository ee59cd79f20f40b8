"""Tells which conversation a request belongs to, by the part that stays as it grows."""

import json
import zlib
from typing import Any

PROMPT_HEAD = 256  # Characters or ids of a bare prompt.


def parse(body: bytes) -> dict[str, Any]:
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


def home(session: str | None, fields: dict[str, Any], n_replicas: int) -> int:
    """The replica that holds the conversation."""
    key = str(session or fields.get("prompt_cache_key") or _opening(fields))
    return zlib.crc32(key.encode(errors="surrogatepass")) % n_replicas
