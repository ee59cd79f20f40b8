"""Replicas behind Ray Serve, one on each of two nodes, against a single `gander serve`."""

import json
from concurrent.futures import ThreadPoolExecutor

import package  # noqa: F401
import pytest
from ray_cluster import (
    CORES,
    LOOPBACK,
    descendants,
    free_port,
    has_ended,
    outward_sockets,
    two_nodes,
)
from serving import Server, wait_until

pytestmark = pytest.mark.slow

KEY = "secret"
MAX_BODY = 1 << 20
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}


class Gateway(Server):
    def __init__(self, port):
        self.host, self.port, self.url = LOOPBACK, port, f"http://{LOOPBACK}:{port}"

    def request(self, method, path, body=None, headers=None):
        return super().request(method, path, body, {"x-api-key": KEY, **(headers or {})})

    def ask(self, messages, headers=None):
        """The replica's number, and its reply."""
        response = self.request(
            "POST", "/v1/chat/completions", {"messages": messages, **GREEDY}, headers
        )
        assert response.status == 200, response.body
        return int(response.headers["X-Gander-Replica"]), response.json()

    def sessions(self):
        """Headers that lead to replica 0, and to replica 1."""
        headers = [{"X-Session-Id": str(i)} for i in range(8)]
        found = {self.ask([user("Hi")], each)[0]: each for each in headers}
        return found[0], found[1]


def user(text):
    return {"role": "user", "content": text}


def ids(reply):
    return reply["choices"][0]["token_ids"]


@pytest.fixture(scope="module")
def cluster():
    with two_nodes(worker_process_setup_hook="ray_cluster.keep_replicas_on_loopback") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def gateway(cluster, thinker):
    from ray import serve

    from gander.ray import application

    port = free_port()
    serve.start(proxy_location="HeadOnly", http_options={"host": LOOPBACK, "port": port})
    model, _, template, *_ = thinker
    options = {"api_key": KEY, "max_body": MAX_BODY, "allow_host": ["a.example", "b.example"]}
    serve.run(application(model, replicas=2, threads=CORES, chat_template=template, **options))
    yield Gateway(port)
    servers = descendants("serve --host")
    serve.shutdown()
    wait_until(lambda: all(map(has_ended, servers)))


def test_each_conversation_stays_where_its_state_is(gateway, server):
    def talk(number):
        messages, homes, last_prompt = [], set(), 0
        for turn in range(3):
            messages.append(user(f"{number}: turn {turn}"))
            home, reply = gateway.ask(messages)
            assert ids(reply) == ids(server.chat(messages, **GREEDY))
            assert reply["gander"]["reused_tokens"] >= last_prompt // 2
            last_prompt = reply["gander"]["prompt_tokens"]
            homes.add(home)
            messages.append({"role": "assistant", "content": "Yes."})
        [home] = homes
        return home

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(talk, range(8))) == {0, 1}


def test_the_official_clients_stream(gateway, server):
    asked = {"model": "any", "messages": [user("Hello")], "max_tokens": 12}

    def said(to, key):
        chunks = to.openai(key).chat.completions.create(**asked, temperature=0, stream=True)
        with to.anthropic(key).messages.stream(**asked, extra_body={"temperature": 0}) as stream:
            message = stream.get_final_message()
        return [chunk.choices[0].delta for chunk in chunks], message.content

    assert said(gateway, KEY) == said(server, "any")


def test_a_state_is_found_on_whichever_replica_holds_it(gateway):
    first, second = gateway.sessions()
    _, reply = gateway.ask([user("Remember me")], second)
    saved = gateway.request("GET", f"/v1/states/{reply['id']}?choice=0", headers=first)
    assert (saved.status, saved.headers["X-Gander-Replica"]) == (200, "1")
    state = gateway.request("POST", "/v1/states", saved.body, first).json()["id"]
    used = gateway.request("POST", "/v1/completions", {"state": state, "prompt": "And"}, second)
    assert (used.status, used.headers["X-Gander-Replica"]) == (200, "0")
    assert gateway.request("GET", "/v1/states/state_0").status == 404


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ({"prompt": "Hi"}, {"Host": "b.example"}, 200),
        ({"prompt": "Hi"}, {"Host": "c.example"}, 403),
        ({"prompt": "Hi"}, {"Origin": "http://c.example"}, 403),
        ({"prompt": "Hi"}, {"x-api-key": "wrong"}, 401),
        (b"{", {}, 400),
        (b"[" * 100_000, {}, 400),
        ({"messages": [1, {"role": "user", "content": [2]}]}, {}, 400),
        (b" " * (MAX_BODY + 1), {}, 413),
    ],
    ids=range(8),
)
def test_the_servers_guards_hold(gateway, body, headers, status):
    response = gateway.request("POST", "/v1/completions", body, headers)
    assert response.status == status
    assert status == 200 or response.json()["error"]["message"]


def test_a_client_that_leaves_frees_its_slot(gateway):
    [session, _] = gateway.sessions()

    def metrics():
        lines = gateway.request("GET", "/metrics", headers=session).body.decode().splitlines()
        return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))

    body = {"prompt": "Go", "max_tokens": 4000, "n": 16, "ignore_eos": True, "stream": True}
    connection = gateway.connect()
    connection.request("POST", "/v1/completions", json.dumps(body), {"x-api-key": KEY, **session})
    with connection.getresponse() as response:
        assert response.readline().startswith(b"data: ")
    connection.close()
    wait_until(lambda: float(metrics()["gander_requests_running"]) == 0)
    assert float(metrics()["gander_abandoned_total"]) == 1


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_a_killed_replica_returns_and_the_other_keeps_its_states(gateway, victim):
    first, second = gateway.sessions()
    messages = [user(f"Who killed the {victim}?")]
    expected = ids(gateway.ask(messages, first)[1])
    gateway.ask(messages, second)

    [server] = [p for p in descendants("serve --host") if "replica-0" in p.parent().cmdline()[0]]
    (server.parent() if victim == "worker" else server).kill()
    wait_until(lambda: has_ended(server))

    def is_back():
        status = gateway.request("GET", "/health", headers=first).status
        assert status in (200, 503)
        return status == 200

    wait_until(is_back)
    for home, session in enumerate([first, second]):
        replica, reply = gateway.ask(messages, session)
        assert (replica, ids(reply)) == (home, expected)
        assert (reply["gander"]["reused_tokens"] > 0) == (home == 1)


def test_the_replicas_keep_to_loopback(gateway):
    assert len(descendants("serve --host")) == 2
    assert not outward_sockets()
