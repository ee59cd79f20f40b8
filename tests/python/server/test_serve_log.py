"""The log has a line for each request, and none of its text."""

import re
import resource

SECRET = "mysecretplan"


def test_each_request_has_a_line_without_its_text(serve, thinker):
    server = serve(*thinker)
    server.complete(SECRET, max_tokens=3, ignore_eos=True)
    server.request("POST", "/v1/completions", {"prompt": SECRET, "max_tokens": SECRET})
    server.request("POST", "/v1/chat/completions", {"messages": [{"role": SECRET, "content": ""}]})
    server.request("POST", "/v1/completions", b'{"prompt": ' + SECRET.encode())
    server.request("GET", f"/{SECRET}?q={SECRET}")
    server.request("GET", f"/v1/states/{SECRET}")
    assert server.stop() == 0
    assert SECRET not in server.log
    lines = re.findall(r"^\d{4}-\S+Z 127\.0\.0\.1 (\w+ \S+ \d+) [\d.]+s(.*)", server.log, re.M)
    assert len(lines) == 6
    model = " model=thinker.gguf"
    assert ("POST /v1/completions 200", f"{model} prompt=12 reused=0 reply=3") in lines
    assert ("POST /v1/completions 400", f"{model} error=invalid_request field=max_tokens") in lines
    assert ("GET (unknown) 404", " error=not_found") in lines


def test_quiet_logs_only_failures(serve, thinker):
    server = serve(*thinker, "--quiet")
    server.complete("a")
    server.request("GET", "/nothing")
    assert server.stop() == 0
    assert re.findall(r" (\d{3}) [\d.]+s", server.log) == ["404"]


def test_a_log_that_nobody_reads_stops_nothing(serve, thinker):
    server = serve(*thinker)
    connection = server.connect()
    for _ in range(2000):  # Their lines are more than a pipe holds.
        connection.request("GET", "/health")
        assert connection.getresponse().read() == b'{"status":"ok"}'
    connection.close()
    assert server.stop() == 0
    assert 0 < server.log.count("GET /health 200") < 2000


def test_a_full_disk_is_logged_and_serving_goes_on(serve, thinker, tmp_path):
    server = serve(*thinker, "--cache-dir", tmp_path)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100, 100))
    for prompt in ("goose", "gander"):
        assert server.complete(prompt)["choices"]
        server.wait_for(cache_unwritten_files=0)
    assert server.stop() == 0
    assert "could not be written, and serving goes on" in server.log
    assert not list(tmp_path.glob("*/*"))
