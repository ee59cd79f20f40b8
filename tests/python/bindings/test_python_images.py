"""Images in Python: their sources, every call that takes them, and the tower's hooks."""

import base64
import importlib
import io
import re

import numpy as np
import PIL.Image
import pytest
from package import ROOT, close, gander, load, program, same
from pictures import GREY, exif, noise, picture, png_of, saved
from safetensors.numpy import load_file
from seeing import MARKS, PIXELS, seeing_dummy

WIDE, TALL, OTHER = noise(96, 64), noise(64, 128, seed=1), noise(96, 64, seed=2)
GREEDY = {"temperature": 0, "stop_at_eos": False, "return_type": "completion"}
RESIDUAL = "visual.blocks.0.hook_resid_post"


def png(pixels):
    return saved(PIL.Image.fromarray(pixels), "PNG")


def data_url(pixels):
    return "data:image/png;base64," + base64.b64encode(png(pixels)).decode()


def load_seeing(**options):
    usual = {"device": "cpu", "threads": 1, "precision": "exact", "image_pixels": PIXELS}
    return gander.load(seeing_dummy(), **usual | options)


@pytest.fixture
def model():
    return load_seeing()


def halve(value, hook):
    value *= 0.5


def test_every_kind_of_source_gives_the_same_image(model, tmp_path):
    (path := tmp_path / "wide.png").write_bytes(png(WIDE))
    image = model.load_image(WIDE)
    same(image.pixels, WIDE)
    assert (image.size, image.rows, image.columns, image.n_patches) == ((96, 64), 2, 3, 24)
    opaque = np.dstack([WIDE, np.full((64, 96), 255, np.uint8)])
    sources = [path, str(path), png(WIDE), bytearray(png(WIDE)), data_url(WIDE), image, opaque]
    sources += [PIL.Image.open(path), np.asfortranarray(WIDE), WIDE.astype(">u2") * 256]
    sources += [io.BytesIO(png(WIDE))]
    for tail in (b"", b"\0"):  # At least one of the two would need padding.
        sources.append("data:;base64," + base64.b64encode(png(WIDE) + tail).decode().rstrip("="))
    assert {model.load_image(source).hash for source in sources} == {image.hash}
    assert model.load_image(OTHER).hash != image.hash
    same(model.load_image(WIDE[..., 0]).pixels, WIDE[..., [0, 0, 0]])


def test_pillow_gives_what_the_file_gives(model):
    files = [saved(picture(mode, (96, 64)), "PNG") for mode in ("1", "L", "LA", "RGBA")]
    files.append(saved(picture("RGB", (96, 64)).quantize(9), "PNG", transparency=3))
    files.append(saved(picture("L", (96, 64)), "PNG", transparency=7))
    files.append(saved(picture("RGB", (96, 64)), "PNG", exif=exif(6)))
    files.append(png_of(np.random.default_rng(0).integers(0, 65536, (64, 96, 1)), 16, GREY))
    for file in files:
        opened = PIL.Image.open(io.BytesIO(file))
        same(model.load_image(opened).pixels, model.load_image(file).pixels)
    assert model.load_image(files[-2]).size == (64, 96)


@pytest.mark.parametrize("mode", PIL.Image.MODES)
def test_every_mode_of_pillow(model, mode):
    assert model.load_image(PIL.Image.new(mode, (96, 64))).n_tokens == 6


def test_bad_images_are_named(model, tmp_path):
    (cut := tmp_path / "cut.png").write_bytes(png(WIDE)[:500])
    for source, kind, words in [
        (cut, gander.FormatError, "cut.png: "),
        (png(WIDE)[:500], gander.FormatError, "image 2: "),
        (PIL.Image.open(cut), gander.FormatError, "image 2: Pillow"),
        (tmp_path / "absent.png", gander.NotFoundError, "absent.png: No such file"),
        ("https://goose.example/a.png", gander.UnsupportedError, "image 2: gander fetches no URL"),
        ("data:image/png;base64,?", gander.FormatError, "image 2: .* not in base64"),
        (WIDE / 255, TypeError, "image 2: pixels are uint8 or uint16, not float64"),
        (WIDE.transpose(2, 0, 1), gander.ArgumentError, "image 2: .* put the channels last"),
        (np.broadcast_to(np.uint8(0), (10**5, 10**5)), gander.UnsupportedError, "the limit is"),
        (WIDE[:0], gander.Error, "image 2: "),
        (load_seeing().load_image(WIDE), gander.ArgumentError, "image 2: .* another model"),
        (3, TypeError, "image 2: .* not int"),
    ]:
        with pytest.raises(kind, match=words):
            model("Hi", images=[WIDE, source])
    with pytest.raises(gander.ArgumentError, match="at most 100 images"):
        model("Hi", images=[WIDE] * 101)
    with pytest.raises(gander.ArgumentError, match="2 rows, but images has 3"):
        model(["a", "b"], images=[WIDE] * 3)
    with pytest.raises(gander.ArgumentError, match="1 image token for 2 images"):
        model(MARKS, images=[WIDE, TALL])
    with pytest.raises(gander.UnsupportedError):
        load("llama")("Hi", images=WIDE)
    with pytest.raises(gander.ArgumentError, match="the most of image_pixels"):
        load_seeing(image_pixels=(4096, 1024))


def test_logits_and_the_tower_are_those_of_a_trace(model, tmp_path):
    options = ["--image-pixels", "{},{}".format(*PIXELS), "--hook", "visual.*"]
    for name, pixels in [("wide.png", WIDE), ("tall.png", TALL)]:
        (tmp_path / name).write_bytes(png(pixels))
        options += ["--image", tmp_path / name]
    text = f"A{MARKS}and{MARKS}are"
    program("trace", seeing_dummy(), "-p", text, *options, "-o", tmp_path / "trace")
    trace = load_file(tmp_path / "trace")
    logits, cache = model.run_with_cache(text, "visual.*", images=[WIDE, TALL])
    same(logits[0], trace["logits"])
    assert list(cache) == [point.name for point in model.hook_points("visual.*")]
    for name, values in cache.items():
        same(values[1], trace[f"{name}.1"])
        same(values[0][tuple(map(slice, trace[f"{name}.0"].shape))], trace[f"{name}.0"])
    assert not cache[RESIDUAL][0, 24:].any()
    assert cache.positions(RESIDUAL)[0].tolist() == [*range(24), *[-1] * 8]
    ids = model.to_tokens(text, images=[WIDE, TALL])
    assert ids[0].tolist() == trace["tokens"].tolist()
    same(model(ids, images=[WIDE, TALL]), logits)


def test_a_loss_leaves_out_an_images_tokens(model):
    tokens = model.to_tokens("A goose", images=WIDE)[0]
    logits, loss = model("A goose", images=WIDE, return_type="both")
    logits = logits[0, :-1].astype(np.float64)
    each = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]
    is_text = np.array(model.to_str_tokens(tokens[1:])) != "<|image_pad|>"
    assert np.count_nonzero(~is_text) == 6
    close(loss, each[is_text].mean())
    close(model("A goose", images=WIDE, return_type="loss", loss_per_token=True)[0], each * is_text)


def test_rows_are_as_they_are_alone(model):
    texts, images = ["One", "Two", "Three"], [WIDE, None, [TALL, OTHER]]
    logits, scores = model(texts, images=images), model.score(texts, images=images)
    replies = model.generate(texts, 4, images=images, **GREEDY)
    for row, (text, own) in enumerate(zip(texts, images, strict=True)):
        (alone,) = model(text, images=own)
        same(logits[row, : len(alone)], alone)
        same(scores[row, : len(alone)], model.score(text, images=own)[0])
        assert replies[row] == model.generate(text, 4, images=own, **GREEDY)
    same(model("One", images=WIDE), model(MARKS + "One", images=WIDE))
    same(model(["One", "Two"], images=WIDE)[1:], model("Two", images=WIDE))
    pieces = model.stream("One", 4, images=WIDE, temperature=0, stop_at_eos=False)
    assert [piece.logprob for piece in pieces] == replies[0].logprobs
    ids = model.generate(model.tokenizer.encode("One"), 4, images=WIDE, temperature=0)
    assert ids[0].tolist() == model.to_tokens("One", images=WIDE)[0].tolist() + replies[0].tokens


def test_the_prefix_cache_tells_images_and_edits_apart(model):
    def ask(model, image, hooks=()):
        with model.hooks(hooks):
            return model.generate("What is in this picture?", 3, images=image, **GREEDY)

    cases = [(WIDE,), (OTHER,), (WIDE, [(RESIDUAL, halve)]), (WIDE,)]
    replies = [ask(model, *case) for case in cases]
    assert replies == [ask(load_seeing(no_cache=True), *case) for case in cases]
    assert len({tuple(reply.logprobs) for reply in replies}) == 3
    assert [replies[i].usage.encoded_images for i in (0, 1, 3)] == [1, 1, 0]


def test_a_state_goes_on_after_an_image_but_not_within_one(model):
    image, state = model.load_image(TALL), model.new_state()
    ids, whole = model.to_tokens("A goose", images=image), model("A goose", images=image)
    model("A", images=image, state=state)
    assert state.images == [gander.ImagePlace(1, 4, 2, image.hash)]
    same(model(" goose", state=model.load_state(state.to_bytes())), whole[:, -6:])
    state.reset()
    state.mark(20)
    model(ids, images=image, state=state)
    state.rewind(4)
    with pytest.raises(gander.ArgumentError, match="within an image; rewind it to position 1"):
        model(ids[:, 4:], images=image, state=state)
    state.rewind(1)
    same(model(ids[:, 1:], images=image, state=state), whole[:, 1:])


def test_each_form_of_a_message(model, tmp_path):
    (path := tmp_path / "wide.png").write_bytes(png(WIDE))
    text = {"type": "text", "text": "What is <|image_pad|>?"}

    def shown(messages, **options):
        """The embeddings of the prompt, which tell its text and its images."""
        seen, before = [], repr(messages)
        with model.hooks([("hook_embed", lambda value, hook: seen.append(value))]):
            model.chat(messages, 1, **options)
        assert repr(messages) == before
        return seen[0]

    def message(part):
        return [{"role": "user", "content": [part, text]}]

    expected = shown(text["text"], images=WIDE)
    embeddings = model.encode_image(WIDE).embeddings
    assert sum((expected[0] == row).all(1).sum() for row in embeddings) == 6
    assert expected.shape[1] == shown(text["text"]).shape[1] + 8
    same(shown(message({"type": "image"}), images=[WIDE]), expected)
    for part in [
        {"type": "image", "image": PIL.Image.open(path)},
        {"type": "image", "path": path},
        {"type": "image", "url": data_url(WIDE)},
        {"type": "image_url", "image_url": {"url": data_url(WIDE)}},
    ]:
        same(shown(message(part)), expected)
    with pytest.raises(gander.Error):
        model.chat(message({"type": "image_url", "image_url": {"url": str(path)}}))
    inline = {"type": "image_url", "image_url": data_url(WIDE)}
    with pytest.raises(gander.FormatError, match=r"^image 2: "):
        model.chat(message(inline) + message({"type": "image", "image": b"damaged"}))
    with pytest.raises(gander.ArgumentError, match=r"^image 101: "):
        model.chat("Hi", images=[b"damaged"] * 101)
    for key in ("image", "path", "url"):
        with pytest.raises(gander.ArgumentError, match="opens no file"):
            model.chat(message({"type": "image", key: str(path)}))
    with pytest.raises(gander.ArgumentError, match=r"1 image parts .* has 0"):
        model.chat(message({"type": "image"}))
    with model.hooks([(RESIDUAL, halve)]):
        edited = shown(text["text"], images=WIDE)
        assert not np.array_equal(edited, expected)
        same(shown(message({"type": "image_url", "image_url": {"url": data_url(WIDE)}})), edited)


def test_a_second_turn_reuses_the_image(model):
    messages = [{"role": "user", "content": [{"type": "image", "image": WIDE}]}]
    first = model.chat(messages, 3, temperature=0)
    messages += [first.message, {"role": "user", "content": "And?"}]
    second = model.chat(messages, 3, temperature=0)
    assert (first.usage.encoded_images, second.usage.encoded_images) == (1, 0)
    assert second.usage.reused_tokens > 6
    assert "".join(d.text for d in model.stream_chat(messages, 3, temperature=0)) == second.text


def test_hooks_on_the_tower():
    model, seen = load_seeing(chunk=8), []
    plain = model(["A", "A"], images=WIDE)

    def halve_the_second(value, hook):
        seen.append((hook.image, value.shape, hook.positions.tolist()))
        return value * (0.5 if hook.image else 1)

    edited = model.run_with_hooks(["A", "A"], [(RESIDUAL, halve_the_second)], images=WIDE)
    width = model.hook_point(RESIDUAL).shape[0]
    assert seen == [(image, (1, 24, width), [list(range(24))]) for image in (0, 1)]
    same(edited[0], plain[0])
    assert not np.allclose(edited[1], plain[1])
    with model.hooks([(RESIDUAL, halve)]):
        encoded = model.encode_image(WIDE)
        same(model("A", images=encoded)[0], edited[1])  # The edit is not made twice.
        _, cache = model.run_with_cache("A", images=WIDE)
    same(cache["hook_embed"][0, 1:7], encoded.embeddings)
    close(cache.stack_head_results().sum(0), cache.decompose_resid(mode="attn")[1:].sum(0))
    for images, words in [(None, "only for images="), (encoded, "an encoded image skips")]:
        with pytest.raises(gander.ArgumentError, match=words):
            model.run_with_hooks("A", [(RESIDUAL, halve)], images=images)


def test_filters_reach_the_tower_only_by_its_name(model):
    pattern = "visual.blocks.1.attn.hook_pattern"
    chosen = gander.Select("visual.*.hook_pattern", layers=-1, heads=[1, 0], positions=[-1, 2])
    whole = model.run_with_cache("A", pattern, images=[WIDE, TALL])[1][pattern]
    _, cache = model.run_with_cache("A", chosen, remove_batch_dim=True, images=[WIDE, TALL])
    assert list(cache) == [pattern]
    for image, last in enumerate([23, 31]):
        same(cache[pattern][image], whole[image, [1, 0]][:, [last, 2]])
    names = [point.name for point in model.hook_points(["*", lambda name: True])]
    assert not any(name.startswith("visual.") for name in [*names, *model.hook_dict])
    with pytest.raises(gander.ArgumentError, match="a Select of their own"):
        model.hook_points(gander.Select([pattern, "hook_embed"], layers=0))


def test_an_export_refuses_the_tower(model, tmp_path):
    export = importlib.import_module("gander.export")
    with pytest.raises(gander.UnsupportedError, match="takes no images"):
        export.write(model, ["A"], tmp_path / "export", hooks=RESIDUAL)


def test_the_manuals_code_for_images_runs(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gander, "load", lambda name: model)
    for name in ("goose.jpg", "a.png", "b.png", "c.png"):
        PIL.Image.fromarray(WIDE).save(name)
    manual, names = (ROOT / "docs" / "python.md").read_text(), {"gander": gander}
    exec("".join(re.findall(r"```py\n(.*?)```", manual, re.DOTALL)), names)
    assert len(names["texts"]) == 2 and names["patches"].shape[:2] == (1, 24)
