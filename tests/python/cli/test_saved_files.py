"""Files as editors save them: each gives the clean file's result, or a message with the cause."""

import json
import shutil
import subprocess

import pytest
from serving import wait_until

GREEDY = ["--temperature", 0, "--threads", 1, "--json"]
PROMPT = "Geese at the café\r\n\r\n\nfly south \n"
VARIABLES = {"messages": [{"role": "user", "content": "café"}], "add_generation_prompt": True}
WORLD = [f"{byte + 1} {bytes([byte])!r} 1" for byte in range(256)] + ["257 'café' 5"]

HARMLESS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "notepad": lambda text: text.rstrip().replace("\n", "\r\n").encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
}
WIDE = ["utf-16", "utf-16-le", "utf-16-be"]


def pretty(value):
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


# Each kind of file: its text, or the keys that it adds to the model's; and a command that reads it.
KINDS = {
    "batch.jsonl": ('"café"\n{"prompt": "b"}\n', ["run", ".", "-n", 2, *GREEDY, "--batch", "{}"]),
    "variables.json": (pretty(VARIABLES), ["template", ".", "-f", "{}"]),
    "schema.json": (
        pretty({"const": "café"}),
        ["run", ".", "-p", "a", *GREEDY, "--json-schema", "{}"],
    ),
    "mine.jinja": ("café\n{{ messages[0].role }}\n", ["template", "{}", "-f", "talk.json"]),
    "chat_template.jinja": ("café\n{{ eos_token }}\n", ["template", ".", "-f", "talk.json"]),
    "vocabulary.txt": ("\n".join(WORLD) + "\n", ["tokenize", "{}", "-p", "a café"]),
    "config.json": ({"rope_theta": 5.0}, ["run", ".", "-p", "Geese", "-n", 2, *GREEDY]),
    "generation_config.json": ({"temperature": 0.25, "do_sample": True}, ["info", "."]),
    "tokenizer.json": ({"version": "café"}, ["tokenize", ".", "-p", "a café"]),
    "tokenizer_config.json": ({"chat_template": "café"}, ["template", ".", "-f", "talk.json"]),
}


@pytest.fixture(scope="module")
def model(gander, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    gander("dummy", "llama", "-o", folder, "--threads", 1)
    (folder / "talk.json").write_text(json.dumps(VARIABLES))
    return folder


@pytest.fixture
def prepare(model, tmp_path):
    """Gives a kind of file's path in a copy of the model, its clean text, and its command."""

    def prepare(name):
        folder = shutil.copytree(model, tmp_path / "Mes modèles")
        path, (text, command) = folder / name, KINDS[name]
        if isinstance(text, dict):
            text = pretty((json.loads(path.read_text()) if path.exists() else {}) | text)
        places = {"{}": path, ".": folder, "talk.json": folder / "talk.json"}
        return path, text, [places.get(word, word) for word in command]

    return prepare


@pytest.mark.parametrize("name", KINDS)
def test_harmless_differences_change_nothing(gander, prepare, name):
    path, text, command = prepare(name)
    without = gander(*command, status=None).stdout
    path.write_text(text)
    clean = gander.bytes(*command)
    assert clean.decode() != without or name == "tokenizer.json", "the file is not read"
    for variant, save in HARMLESS.items():
        if variant != "blank lines" or path.suffix != ".jinja":  # A template prints them.
            path.write_bytes(save(text))
            assert gander.bytes(*command) == clean, variant


@pytest.mark.parametrize("name", KINDS)
def test_other_encodings_are_named(gander, prepare, name):
    path, text, command = prepare(name)
    for encoding in WIDE:
        path.write_text(text, encoding)
        line = gander.fails(*command)
        assert "as UTF-8" in line
        assert name in line or "the chat template" in line
    if not text.isascii():
        path.write_text(text, "cp1252", errors="replace")
        assert "not UTF-8" in gander.fails(*command)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n  "type": "string",\n}\n', "line 3: a comma follows the last item"),
        ('{\r\n  "enum": [1, 2, ]}', "line 2: a comma follows the last item"),
        ('// Mine\n{"type": "string"}', "line 1: JSON has no comments"),
        ('{\n  "type": "string" # Mine\n}', "line 2: JSON has no comments"),
    ],
)
def test_slips_in_json_are_named(gander, prepare, text, cause):
    path, _, command = prepare("schema.json")
    path.write_text(text)
    assert cause in gander.fails(*command)


def test_a_prompt_loses_its_mark_and_nothing_else(gander, model, tmp_path):
    def run(*prompt, **options):
        return gander("run", model, "-n", 2, *GREEDY, *prompt, **options)

    path = tmp_path / "ma requête.txt"
    clean = run("--tokens", ",".join(map(str, PROMPT.encode()))).stdout
    for encoding in ("utf-8", "utf-8-sig"):
        path.write_bytes(PROMPT.encode(encoding))
        result = run("-f", path)
        assert (result.stdout, result.stderr) == (clean, "")
    assert run("-f", "-", stdin="\ufeff" + PROMPT).stdout == clean
    for encoding in ("utf-16-le", "utf-16-be"):
        path.write_bytes(("\ufeff" + PROMPT).encode(encoding))
        assert "save it as UTF-8" in gander.fails("run", model, "-f", path)
    path.write_bytes(("\n" + PROMPT).encode("cp1252"))
    assert f"{path}, line 2: byte 0xe9 is not UTF-8" in run("-f", path).stderr


@pytest.mark.parametrize(
    ("encoding", "warning"),
    [("utf-8", ""), ("utf-8-sig", "byte order mark"), ("cp1252", "not UTF-8")]
    + [(encoding, "as UTF-8") for encoding in WIDE],
)
def test_tokenize_takes_every_byte(gander, model, tmp_path, encoding, warning):
    (tmp_path / "text").write_bytes(PROMPT.encode(encoding))
    result = gander("tokenize", model, "-f", tmp_path / "text")
    assert bytes(json.loads(result.stdout)) == PROMPT.encode(encoding)
    assert warning in result.stderr and bool(warning) == bool(result.stderr)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_piped_chat_in_utf16_is_refused(gander, model, encoding):
    command = [gander.path, "chat", model, "-n", "1", "--threads", "1"]
    result = subprocess.run(command, input="\ufeffHello\n".encode(encoding), capture_output=True)
    assert result.returncode == 1 and b"save it as UTF-8" in result.stderr


@pytest.fixture
def linked(tmp_path):
    """A link to a folder, both with spaces and accents."""
    (tmp_path / "disque n° 2" / "données").mkdir(parents=True)
    (tmp_path / "mémoire cachée").symlink_to("disque n° 2/données")
    return tmp_path / "mémoire cachée"


def test_outputs_go_through_odd_paths(gander, model, linked):
    converted, state = linked / "l'oie grise.gguf", linked / "état 1"
    gander("convert", model, "--type", "f32", "-o", converted, "--threads", 1)
    gander("trace", converted, "-p", "Geese", "-o", linked / "ça", "--save-state", state)
    resumed = gander("run", converted, "--load-state", state, "-n", 3, *GREEDY).stdout
    whole = gander("run", model, "-p", "Geese", "-n", 3, *GREEDY).stdout
    assert json.loads(resumed)["tokens"] == json.loads(whole)["tokens"]
    assert linked.is_symlink() and len(list(linked.resolve().iterdir())) == 3


@pytest.mark.parametrize("link", [".", "models--org--goose"])
def test_the_hub_cache_may_be_linked_elsewhere(gander, model, hub, linked, link):
    hub.add("org/goose", {path.name: path.read_bytes() for path in model.iterdir()})
    (hub.cache / link).parent.mkdir(exist_ok=True)
    (hub.cache / link).symlink_to(linked)
    options = "-p", "Geese", "-n", 2, *GREEDY
    clean = gander("run", model, *options).stdout
    assert gander("run", "org/goose", *options, env=hub.env).stdout == clean
    hub.stop()
    assert gander("run", "org/goose", *options, env=hub.env).stdout == clean
    assert (hub.cache / link).is_symlink() and list(linked.resolve().glob("**/blobs/*"))


def test_a_link_to_a_missing_disk_is_named(gander, model, hub, tmp_path):
    hub.add("org/goose", {path.name: path.read_bytes() for path in model.iterdir()})
    hub.cache.symlink_to(tmp_path / "unplugged" / "cache")
    assert f"{hub.cache} is a link to nothing" in gander.fails("pull", "org/goose", env=hub.env)


def test_the_servers_cache_may_be_linked_elsewhere(serve, recurrent, linked):
    server = serve(*recurrent, "--cache-dir", linked)
    first = server.complete([1, 2, 3], max_tokens=1)
    wait_until(lambda: list(linked.resolve().glob("*/*.safetensors")))
    assert server.stop() == 0
    again = serve(*recurrent, "--cache-dir", linked).complete([1, 2, 3], max_tokens=1)
    assert again["choices"] == first["choices"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 3


def test_a_token_file_from_notepad_serves(gander, model, hub, tmp_path):
    hub.add("org/goose", {path.name: path.read_bytes() for path in model.iterdir()})
    hub.gated["org/goose"] = "hf_secret"
    env = {**hub.env, "HF_TOKEN_PATH": tmp_path / "token"}
    (tmp_path / "token").write_bytes("hf_secret\r\n".encode("utf-16"))
    assert "as UTF-8" in gander.fails("pull", "org/goose", env=env)
    (tmp_path / "token").write_bytes("hf_secret\r\n".encode("utf-8-sig"))
    gander("pull", "org/goose", env=env)
