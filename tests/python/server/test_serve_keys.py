"""Each API key has its own cache, uploads and replies, and `cache_salt` divides a key's cache."""

import shutil

import pytest

from models import recordings

SECRET = "The password of the goose house is marsh-marigold. " * 3
KEYS = ("--api-key", "ann", "--api-key", "bob")


def call(server, key, method, path, body=None):
    return server.request(method, path, body, {"x-api-key": key})


def known(server, key, prompt=SECRET, **fields):
    """How much of the prompt the reply says that the cache has seen."""
    body = {"prompt": prompt, "max_tokens": 1, **fields}
    usage = call(server, key, "POST", "/v1/completions", body).json()["gander"]
    assert usage["reused_tokens"] <= usage["matched_tokens"]
    return usage["matched_tokens"]


@pytest.mark.parametrize("options", [(), ("--match-text",)])
def test_only_the_same_key_and_salt_share(serve, thinker, options):
    server = serve(*thinker, *KEYS, *options)
    callers = [("ann", None), ("bob", None), ("ann", "a"), ("bob", "a"), ("ann", "a\0b")]
    for seen in (0, len(SECRET)):
        assert [known(server, key, cache_salt=salt) for key, salt in callers] == [seen] * 5
    assert call(server, "eve", "GET", "/v1/models").status == 401
    assert call(server, "ann", "POST", "/v1/completions", {"cache_salt": 1}).status == 400


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/chat/completions", "messages"),
        ("/v1/messages", "messages"),
        ("/v1/responses", "input"),
    ],
)
def test_what_is_prepared_or_exported_keeps_its_salt(serve, thinker, path, field):
    server = serve(*thinker)
    limits = {"max_tokens": 2, "max_output_tokens": 2}
    body = {field: [{"role": "user", "content": SECRET}], **limits}
    reply = server.post(path, body | {"cache_salt": "a"})
    server.get(f"/v1/states/{reply['id']}")
    server.wait_until_idle()
    assert server.metrics()["idle_tokens_total"] > 0
    assert server.post(path, body)["gander"]["matched_tokens"] == 0
    assert server.post(path, body | {"cache_salt": "a"})["gander"]["reused_tokens"] > len(SECRET)


def test_a_folder_serves_each_key_its_own(serve, recurrent, tmp_path):
    first = serve(*recurrent, *KEYS, "--cache-dir", tmp_path)
    known(first, "ann")
    known(first, "bob", cache_salt="a")
    assert first.stop() == 0
    second = serve(*recurrent, *KEYS[2:], *KEYS[:2], "--cache-dir", tmp_path)
    assert known(second, "bob") == known(second, "ann", cache_salt="a") == 0
    assert known(second, "ann") == known(second, "bob", cache_salt="a") == len(SECRET)
    assert second.stop() == 0
    assert known(serve(*recurrent, "--cache-dir", tmp_path), "any") == 0


@pytest.mark.parametrize(("keys", "reused"), [((), 8), (KEYS[:2], 8), (KEYS, 0)])
def test_a_folder_of_format_1_goes_to_a_lone_key(serve, tmp_path, keys, reused):
    """The files are never to be made again: every release must read them."""
    recorded = recordings.FOLDER / "state-1"
    cache = shutil.copytree(recorded / "cache", tmp_path / "cache")
    server = serve(recorded / "model.gguf", "--isa", "portable", "--cache-dir", cache, *keys)
    body = {"prompt": list(range(1, 11)), "max_tokens": 1}
    usage = call(server, "ann", "POST", "/v1/completions", body).json()["gander"]
    assert usage["reused_tokens"] == reused


def test_uploads_and_replies_are_a_keys_own(serve, recurrent):
    server = serve(*recurrent, *KEYS)
    reply = call(server, "ann", "POST", "/v1/completions", {"prompt": "a"}).json()["id"]
    state = call(server, "ann", "GET", f"/v1/states/{reply}").body
    upload = call(server, "ann", "POST", "/v1/states", state).json()["id"]
    assert call(server, "bob", "GET", "/v1/states").json()["data"] == []
    for method, name in (("GET", reply), ("GET", upload), ("DELETE", upload)):
        assert call(server, "bob", method, f"/v1/states/{name}").status == 404
    for key, status in (("bob", 404), ("ann", 200)):
        body = {"prompt": "b", "state": upload}
        assert call(server, key, "POST", "/v1/completions", body).status == status


def test_keys_come_from_a_file(gander, serve, recurrent, tmp_path):
    file = tmp_path / "keys"
    file.write_bytes("\ufeff# The team\r\n ann  # Hers.\r\n\r\nb#b".encode())
    server = serve(*recurrent, "--api-key-file", file, env={"GANDER_API_KEY": "eve"})
    statuses = [call(server, key, "GET", "/v1/models").status for key in ("ann", "b#b", "#", "eve")]
    assert statuses == [200, 200, 401, 401]
    for text, cause in (("# Nobody\n", "no key"), ("ann bob", "several words"), ("a\0", "0x00")):
        file.write_text(text)
        assert cause in gander.fails("serve", *recurrent, "--api-key-file", file)
