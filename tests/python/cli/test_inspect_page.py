"""The page of `gander inspect`, in headless Chromium."""

import json
import os

import numpy as np
import pytest
from pictures import noise
from seeing import SIZES, image_files, seeing_dummy
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

pytestmark = pytest.mark.skipif("GANDER_SANITIZED" in os.environ, reason="the script is the same")
MARKUP = ['</script><script>document.title="x"</script>', "<!--<script>", "<img src=x>{{data}}"]


class View:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def open(self, inspection):
        self.browser.get(inspection.path.as_uri())

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(n => n.textContent)"
        return self.run(script, selector)

    def tip(self, selector, across, down):
        """Points at a share of an element's width and height, and reads the tooltip."""
        node = self.browser.find_element(By.CSS_SELECTOR, selector)
        self.run("arguments[0].scrollIntoView({block: 'center'})", node)
        x, y = (across - 0.5) * node.size["width"], (down - 0.5) * node.size["height"]
        ActionChains(self.browser, 0).move_to_element_with_offset(node, x, y).perform()
        return self.texts("#tip > *")


@pytest.fixture
def view(browser):
    browser.set_window_size(1200, 1000)
    view = View(browser)
    yield view
    assert browser.get_log("browser") == []  # No exception, and nothing against the policy.
    assert view.run("return performance.getEntriesByType('resource').length") == 0


def test_every_view_shows_the_numbers(dummy_of, inspect, view):
    model = dummy_of("qwen35moe")
    page = inspect(model, "-p", "goose pond", "--no-bos", "--against", "q8_0", tokens=None)
    view.open(page)
    sections = ["Comparison", "Prompt", "Logit lens", "Attention", "State", "Experts"]
    assert view.texts("h2") == view.texts("nav a") == sections
    assert view.texts(".verdict code")[0] == page.stdout.split()[2]
    assert len(view.texts(".mark")) == 1

    def close(text, value):
        return float(text.rstrip("%")) == pytest.approx(value, 0.05 if "e" in text else 0.006)

    title, _, key, _, weight = view.tip("#attention .plot", 0.35, 0.65)
    assert (title, key) == ("“p” at 6", "“s” at 3")
    assert close(weight, page.maps("effective_attention", 0)[0, 6, 1 + 3])
    _, row, size, *_ = view.tip("#state .plot", 0.45, 0.1)
    assert row == "layer 2" and close(size, (page.grids["state", 2][4] ** 2).sum() ** 0.5)
    _, expert, weight, *_ = view.tip("#routing .plot", 0.05, 0.5)
    assert expert == f"expert {page.grids['experts', 0][0, 0]}"
    assert close(weight, page.grids["expert_weights", 0][0, 0])
    _, row, error = view.tip("#comparison .plot", 0.25, 0.9)
    assert row == "layer 0" and close(error, page.grids["error.keys", 0][0, 2])

    view.run("for (const button of document.querySelectorAll('button')) button.click()")
    assert view.texts("#lens td")[0] == f"{page.grids['lens.entropy', 3][0, 0] / 0.693147:.1f}"
    ActionChains(view.browser).send_keys(Keys.LEFT, Keys.LEFT).perform()
    assert view.texts(".focused") == ["o"] * 3


def test_tokens_and_names_stay_text(gander, inspect, view, tmp_path):
    model = tmp_path / "<b>\"&'.gguf"
    gander("dummy", "llama", "-o", tmp_path / "folder")
    tokenizer = json.loads((tmp_path / "folder" / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    first = 1 + max(token["id"] for token in added)
    texts = [*MARKUP, "a\u202eb\ufeff"]
    added += [added[0] | {"id": first + i, "content": text} for i, text in enumerate(texts)]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    gander("dummy", "llama", "-o", model)
    prompt = tmp_path / "prompt"
    prompt.write_bytes("".join(texts).encode() + b"\xff\xe2\x00\n")
    options = ("-f", prompt, "--no-bos", "--tokenizer", tmp_path / "tokenizer.json")
    page = inspect(model, *options, "--against", "q8_0", tokens=None)
    view.open(page)
    shown = [*MARKUP, r"a\u{202E}b\u{FEFF}", r"\xFF", r"\xE2", r"\u{0}", "↵"]
    assert view.texts("#prompt .token") == view.texts("thead th")[1:] == shown
    assert view.tip("#lens td", 0.5, 0.5)[0] == f"Layer 1, after “{MARKUP[0]}” at 0"
    assert view.texts("h1") == [model.name] and view.browser.title.startswith(model.name)
    assert len(view.texts("script")) == 2 and not view.texts("img, h1 *")


def test_the_page_says_what_it_leaves_out(dummy_of, inspect, view):
    choice = ("--positions", "4-9", "--layers", "1", "--heads", "1")
    view.open(inspect(dummy_of("qwen35"), *choice, "--against", "cpu", tokens=[7] * 300))
    notes = " ".join(view.texts(".note"))
    for words in ("4 to 9, of 0 to 299", "--layers chose", "--heads chose", "worst of 2"):
        assert words in notes
    assert view.texts(".verdict h3") == ["Every value is the same"]


def test_a_lone_token_and_values_that_are_not_numbers(dummy_of, inspect, altered, view):
    model = dummy_of("qwen35moe")
    broken = altered(model, "blk.0.ssm_out.weight", float("nan"))
    view.open(inspect(broken, "--against", model, tokens=[65]))
    view.run("for (const button of document.querySelectorAll('button')) button.click()")
    assert len(view.texts("h2")) == 6 and "Infinity" in view.texts(".verdict p")[0]


def test_attention_over_a_picture(inspect, view, tmp_path):
    both = image_files(tmp_path, (96, 64), (64, 128))
    page = inspect(seeing_dummy(), "-p", "AB", *both, *SIZES, tokens=None)
    view.open(page)
    assert view.texts("#prompt .token")[1::3] == ["▣ image 1", "▣ image 2", "B"]
    read = """const canvas = document.querySelectorAll(arguments[0])[1];
        return [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"""
    shown = np.reshape(view.run(read, ".picture [role=img]"), (128, 64, 4))
    assert (shown[..., :3] == noise(64, 128, seed=1)).all()

    def check(layer, head, row):
        weights = page.grids["image_attention", layer][head].reshape(-1, 14)[row, 6:]
        opacity = 0.9 * 255 * abs(weights) / abs(weights).max()
        assert view.run(read, ".overlay")[3::4] == pytest.approx(opacity, abs=1)
        _, _, place, _, weight = view.tip(".card + .card .picture", 0.75, 0.6)
        assert place == "row 2, column 1, at 14"
        assert float(weight.rstrip("%")) == pytest.approx(weights[5] * 100**layer, 0.05)

    check(0, 0, -1)
    view.run("document.querySelectorAll('#attention > .choices button')[1].click()")
    view.run("document.querySelectorAll('.heads button')[1].click()")
    ActionChains(view.browser).send_keys(Keys.LEFT).perform()
    check(1, 1, -2)
    view.run("document.querySelector('#prompt .token').click()")
    assert not any(view.run(read, ".overlay")[3::4])
    assert view.texts(".picture + p") == ["This token comes before the image."] * 2
