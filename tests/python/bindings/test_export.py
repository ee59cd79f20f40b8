"""gander.export: its values, its files, and resuming."""

import json
import resource
import signal
import stat
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from conftest import ROOT
from package import gander as package

from gander import export

TEXTS = [f"Goose {i}" + " flies" * (i % 4) for i in range(11)]
RESIDUAL = "blocks.1.hook_resid_post"
USUAL = {"hooks": RESIDUAL, "states": "state.0", "shard_size": 4, "batch_size": 3}


@pytest.fixture(scope="module")
def path(gander, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "hybrid.gguf"
    gander("dummy", "qwen35moe", "-o", path)
    return path


@pytest.fixture(scope="module")
def model(path):
    return package.load(path, threads=1)


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def shard_times(folder):
    return {path.parent.name: path.stat().st_mtime_ns for path in folder.glob("*/tokens.npy")}


@pytest.mark.parametrize("positions", [None, -1, [0, 9, -1], 25])
def test_each_text_gets_what_it_gets_alone(model, tmp_path, positions):
    hooks = [
        "blocks.1.hook_out",  # An alias.
        "blocks.0.mlp.hook_expert_indices",
        "blocks.3.attn.hook_attn_scores",
        "blocks.3.attn.hook_q_normed",
        package.Select("*.hook_state", layers=[0, 2], heads=1),
        package.Select("*.hook_effective_attention", layers=1, heads=[0, 3]),
    ]
    chosen = {"hooks": hooks, "positions": positions, "states": ["state.2", "conv_*.0"]}
    done = export.write(model, TEXTS, tmp_path, **USUAL | chosen, state_heads=[3])
    assert len(done) == len(TEXTS) and len(done.names) == 7 + 4
    for text, got in zip(TEXTS, done, strict=True):
        state = model.new_state()
        _, cache = model.run_with_cache(text, hooks, state=state, remove_batch_dim=True)
        everywhere = np.arange(state.position)
        asked = everywhere if positions is None else np.atleast_1d(positions)
        rows = np.unique(everywhere[asked[asked < state.position]])
        wanted = {"tokens": state.tokens, "positions": rows.astype(np.int32)}
        for name, values in cache.items():
            values = values.swapaxes(0, 1) if model.hook_point(name).heads_first else values
            wanted[name] = values[rows]
        wanted |= {name: state[name] for name in ("conv_q.0", "conv_k.0", "conv_v.0")}
        wanted["state.2"] = state["state.2"][[3]]
        assert got.keys() == wanted.keys()
        for name, values in wanted.items():
            values = values.astype(np.float16) if values.dtype.kind == "f" else values
            np.testing.assert_array_equal(got[name], values, name, strict=True)


def test_numpy_alone_maps_the_files(model, tmp_path):
    done = export.write(model, iter(TEXTS), tmp_path, **USUAL, max_tokens=9, dtype="float32")
    manifest = json.loads((tmp_path / "export.json").read_text())
    assert (manifest["version"], manifest["texts"]) == (1, 11)
    rows = np.load(tmp_path / "00002" / f"{RESIDUAL}.npy", mmap_mode="r")
    offsets = np.load(tmp_path / "00002" / "row_offsets.npy")
    assert offsets.tolist() == [0, 7, 16, 25]
    _, cache = model.run_with_cache(model.to_tokens(TEXTS[9])[:, :9], RESIDUAL)
    np.testing.assert_array_equal(rows[7:16], cache[RESIDUAL][0])
    np.testing.assert_array_equal(done[-2][RESIDUAL], rows[7:16])
    assert [len(shard["state.0"]) for shard in done.shards()] == [4, 4, 3]
    with pytest.raises(IndexError):
        done[11]


KILLED = """
import json, os, signal, sys
import gander.export

def die(task, done, total):
    if done == 7:
        os.kill(os.getpid(), signal.SIGKILL)

texts, options = json.load(sys.stdin)
model = gander.load(sys.argv[1], threads=1)
gander.export.write(model, texts, sys.argv[2], progress=die, **options)
"""


def test_a_killed_export_resumes_to_the_same_files(gander, model, path, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "my café"
    export.write(model, TEXTS, whole, **USUAL | {"batch_size": 1})
    run = subprocess.run(
        [sys.executable, "-c", KILLED, path, resumed],
        input=json.dumps([TEXTS, USUAL]).encode(),
        env=gander.environment({"PYTHONPATH": ROOT / "python"}),
    )
    assert run.returncode == -signal.SIGKILL
    assert list(resumed.glob(f".partial-*/*/{RESIDUAL}.npy")), "it was not killed within a shard"
    with pytest.raises(package.FormatError, match="unfinished"):
        export.read(resumed)
    before = shard_times(resumed)
    export.write(model, TEXTS, resumed, **USUAL)
    assert files(resumed) == files(whole)
    assert list(before) == ["00000"] and before.items() < shard_times(resumed).items()


def test_texts_can_be_appended(model, tmp_path):
    export.write(model, TEXTS, tmp_path / "whole", **USUAL)
    export.write(model, TEXTS[:6], tmp_path / "grown", **USUAL)
    export.write(model, TEXTS, tmp_path / "grown", **USUAL)
    assert files(tmp_path / "grown") == files(tmp_path / "whole")


@pytest.mark.parametrize(
    ("texts", "loading", "options", "words"),
    [
        ([*TEXTS[:5], "Duck", *TEXTS[6:]], {}, {}, "text 5 is missing, or is not the one"),
        (TEXTS[:10], {}, {}, "text 10 is missing"),
        (TEXTS[:8], {}, {}, "holds more than these 8"),
        (TEXTS, {"type": "q8_0"}, {}, "begun with type"),
        (TEXTS, {"precision": "exact"}, {}, "begun with precision"),
        (TEXTS, {}, {"states": "state.1"}, "begun with arrays"),
        (TEXTS, {}, {"positions": -1}, "begun with positions"),
        (TEXTS, {}, {"shard_size": 5}, "begun with shard_size 4"),
    ],
)
def test_another_export_leaves_the_folder_alone(
    model, path, tmp_path, texts, loading, options, words
):
    export.write(model, TEXTS, tmp_path, **USUAL)
    before = files(tmp_path)
    other = package.load(path, threads=1, **loading) if loading else model
    with pytest.raises(package.ArgumentError, match=words):
        export.write(other, texts, tmp_path, **USUAL | options)
    assert files(tmp_path) == before


def test_padded_ids_are_exported_as_their_texts(model, tmp_path):
    export.write(model, TEXTS, tmp_path / "texts", **USUAL)
    export.write(model, model.to_tokens(TEXTS, padding_side="left"), tmp_path / "ids", **USUAL)
    assert files(tmp_path / "ids") == files(tmp_path / "texts")


def test_a_rewritten_shard_and_manifest_keep_their_modes_and_their_owners_files(model, tmp_path):
    export.write(model, TEXTS[:1], tmp_path, **USUAL)
    (tmp_path / "00000" / "mine.txt").write_text("honk")
    modes = {"export.json": 0o600, "00000": 0o750, "00000/state.0.npy": 0o440}
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    assert len(export.write(model, TEXTS[:2], tmp_path, **USUAL)[1]["tokens"]) == len(TEXTS[1])
    assert {name: stat.S_IMODE((tmp_path / name).stat().st_mode) for name in modes} == modes
    assert (tmp_path / "00000" / "mine.txt").read_text() == "honk"


def scale(value, hook, factor):
    return value * factor


class Scale:
    def __init__(self, factor):
        self.factors = {"all": np.full(1, factor)}

    def __call__(self, value, hook):
        return value * self.factors["all"]


def with_factor(factor):
    def steer(value, hook):
        return value * steer.factor

    steer.factor = factor
    return steer


EARLY = "blocks.0.hook_resid_post"
STEERING = {
    "argument": lambda x: (EARLY, partial(scale, factor=x)),
    "closure": lambda x: (EARLY, lambda value, hook: value * x),
    "global": lambda x: (EARLY, eval("lambda value, hook: value * x", {"x": x})),
    "code": lambda x: (EARLY, eval(f"lambda value, hook: value * {x}")),
    "attribute": lambda x: (EARLY, with_factor(x)),
    "object": lambda x: (EARLY, Scale(x)),
    "position": lambda x: (package.Select(EARLY, positions=x), Scale(2)),
}


@pytest.mark.parametrize("steering", STEERING.values(), ids=STEERING)
def test_only_the_hooks_that_began_an_export_resume_it(model, tmp_path, steering):
    with model.hooks([steering(2)]):
        done = export.write(model, TEXTS[:1], tmp_path, **USUAL)
    assert [edit["point"] for edit in done.manifest["edits"]] == [EARLY]
    for others in ([], [steering(3)], [steering(2)] * 2):
        with model.hooks(others), pytest.raises(package.ArgumentError, match="begun with the hook"):
            export.write(model, TEXTS[:2], tmp_path, **USUAL)
    with model.hooks([steering(2)]):
        assert len(export.write(model, TEXTS[:2], tmp_path, **USUAL)) == 2


def test_what_a_hook_keeps_in_its_point_counts_too(path, tmp_path):
    model = package.load(path)
    model.add_hook(EARLY, lambda value, hook: value * hook.ctx["factor"])
    model.hook_dict[EARLY].ctx["factor"] = 2
    export.write(model, TEXTS[:1], tmp_path, **USUAL)
    model.hook_dict[EARLY].ctx["factor"] = 3
    with pytest.raises(package.ArgumentError, match="begun with the hook"):
        export.write(model, TEXTS[:2], tmp_path, **USUAL)


def test_an_export_from_widened_fp8_is_resumed(tmp_path):
    model = package.load(ROOT / "tests" / "recorded" / "state-1" / "fp8" / "model")
    texts, options = [[1, 2], [3, 4]], {"hooks": "hook_embed", "shard_size": 1}
    manifest = export.write(model, texts[:1], tmp_path, **options).manifest
    del manifest["edits"]
    manifest |= {"fingerprint": f"{model.info.fingerprint:016x}", "type": "F16"}
    (tmp_path / "export.json").write_text(json.dumps(manifest))
    assert len(export.write(model, texts, tmp_path, **options)) == 2


STEERED = """
import sys, numpy as np, gander.export
model, words, push = gander.load(sys.argv[1], threads=1), set("goose"), np.arange(256) / 256
model.add_hook("hook_embed", lambda x, hook: x + np.sqrt(push) * len(words) / model.cfg.d_model)
gander.export.write(model, sys.argv[3:], sys.argv[2], states="state.0")
"""


def test_another_process_knows_the_same_hooks(gander, path, tmp_path):
    for n in (1, 2):
        env = gander.environment({"PYTHONPATH": ROOT / "python", "PYTHONHASHSEED": n})
        subprocess.check_call([sys.executable, "-c", STEERED, path, tmp_path, *TEXTS[:n]], env=env)
    assert len(export.read(tmp_path)) == 2


@pytest.mark.parametrize("steered", [False, True])
def test_an_export_that_does_not_name_its_hooks_is_known_by_its_values(model, tmp_path, steered):
    hooks = [[], [STEERING["argument"](2)]]
    with model.hooks(hooks[steered]):
        manifest = export.write(model, TEXTS[:2], tmp_path, **USUAL).manifest
    del manifest["edits"]
    manifest["fingerprint"] = f"{model.info.fingerprint:016x}"  # Those have the sampled kind.
    (tmp_path / "export.json").write_text(json.dumps(manifest))
    with model.hooks(hooks[not steered]), pytest.raises(ValueError, match="other hooks made it"):
        export.write(model, TEXTS[:5], tmp_path, **USUAL)
    with model.hooks(hooks[steered]):
        assert len(export.write(model, TEXTS[:5], tmp_path, **USUAL)) == 5


def test_other_weights_of_the_same_shape_are_refused(gander, model, tmp_path):
    export.write(model, TEXTS[:1], tmp_path / "out", **USUAL)
    gander("dummy", "qwen35moe", "--seed", 5, "-o", tmp_path / "other.gguf")
    with pytest.raises(package.ArgumentError, match="begun with fingerprint"):
        export.write(package.load(tmp_path / "other.gguf"), TEXTS, tmp_path / "out", **USUAL)


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        ("Goose", {}, "one string"),
        ([], {}, "no texts"),
        (["Goose", ""], {}, "text 1 is ''"),
        (["Goose", None], {}, "text 1: "),
        ([[1], [2, 99999]], {}, "text 1: token id 99999"),
        ([[1], [1] * 5000], {}, "text 1 has 5000 tokens.*max_tokens"),
        (TEXTS, {"hooks": "blocks.1.hook_resid_pots"}, RESIDUAL),
        (TEXTS, {"hooks": [package.Select(RESIDUAL, positions=1)]}, "outside of Select"),
        (TEXTS, {"hooks": [], "states": []}, "nothing is chosen"),
        (TEXTS, {"states": "keys.3"}, "no recurrent array.*state.0"),
        (TEXTS, {"state_heads": 4}, "no head 4"),
        (TEXTS, {"states": "conv_q.0", "state_heads": 0}, "needs a matrix"),
        (TEXTS, {"dtype": "int8"}, "dtype is one of"),
        (TEXTS, {"shard_size": 0}, "shard_size"),
        (TEXTS, {"hook": RESIDUAL}, "did you mean hooks"),
    ],
)
def test_bad_input_is_named(model, tmp_path, texts, options, words):
    with pytest.raises((package.Error, TypeError), match=words):
        export.write(model, texts, tmp_path, **USUAL | options)
    assert files(tmp_path).keys() <= {".lock"}


def test_a_value_too_large_for_float16_is_not_stored(model, tmp_path):
    def enlarge(value, hook):
        value[1, 2, 0] = 70000

    refusal = pytest.raises(package.ArgumentError, match=r"reaches 70000 in text 1.*float32")
    with model.hooks([(RESIDUAL, enlarge)]), refusal:
        export.write(model, TEXTS, tmp_path, **USUAL)
    assert not list(tmp_path.rglob("*.npy"))


def test_a_shard_without_room_is_refused_with_its_size(model, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(package.FileError, match=r"state.0 takes 131,200 bytes"):
            export.write(model, TEXTS, tmp_path, **USUAL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_folder_in_other_use_is_refused(model, tmp_path):
    def intrude(task, done, total):
        export.write(model, TEXTS, tmp_path / "out", **USUAL)

    with pytest.raises(package.FileError, match="another export is writing"):
        export.write(model, TEXTS, tmp_path / "out", progress=intrude, **USUAL)
    with pytest.raises(package.ArgumentError, match="holds other files"):
        export.write(model, TEXTS, tmp_path, **USUAL)


def test_damage_and_later_versions_are_named(model, tmp_path):
    done = export.write(model, TEXTS, tmp_path, **USUAL)
    before = files(tmp_path)
    (tmp_path / "00001" / "state.0.npy").write_bytes(before["00001/state.0.npy"][:-1])
    with pytest.raises(package.FormatError, match=r"state.0.npy is missing or damaged"):
        done[4]
    for manifest, words in [
        (json.dumps(done.manifest | {"version": 2}), "has version 2"),
        ("[]", "not from an export"),
        ("{", "is damaged"),
    ]:
        (tmp_path / "export.json").write_text(manifest)
        with pytest.raises(package.Error, match=words):
            export.read(tmp_path)
    with pytest.raises(package.NotFoundError, match="is not an export"):
        export.read(tmp_path / "00000")
