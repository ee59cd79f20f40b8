"""The chat page, in headless Chromium."""

import json
import shutil

import pytest
from embedders import Embedder
from image_chats import data_url, image_url, picture
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from serving import Server, saying, wait_until

# Adds fields to the page's requests, so that a random model says what a test needs.
STEER = """
const fields = arguments[0];
window.realFetch ??= window.fetch;
window.fetch = (path, options) => {
  window.sent = JSON.parse(options.body);
  return realFetch(path, { ...options, body: JSON.stringify({ ...sent, ...fields }) });
};
"""
STORE = """
localStorage.setItem("gander.conversation.shown", arguments[0]);
history.replaceState(null, "", "#shown");
"""
GIVE_FILE = """
const [how, name, type, bytes] = arguments;
const data = new DataTransfer();
data.items.add(new File([new Uint8Array(bytes)], name, { type }));
const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
const event = new (how === "paste" ? ClipboardEvent : DragEvent)(how, options);
document.getElementById("message").dispatchEvent(event);
"""
COUNT_STORED_IMAGES = """
indexedDB.open("gander").onsuccess = ({ target }) => {
  const request = target.result.transaction("images").objectStore("images").count();
  request.onsuccess = () => arguments[0](request.result);
};
"""
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


class Page:
    def __init__(self, browser, server):
        self.browser, self.run = browser, browser.execute_script
        browser.get("about:blank")
        storage = {"origin": server.url, "storageTypes": "local_storage,indexeddb"}
        browser.execute_cdp_cmd("Storage.clearDataForOrigin", storage)
        browser.set_window_size(1100, 800)
        browser.get(server.url)
        browser.get_log("browser")

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def last(self, selector):
        return self.all(selector)[-1]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return [text.strip() for text in self.run(script, selector)]

    def type(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def wait_for_reply(self):
        wait_until(lambda: not self.all(".live"))

    def say(self, message, reply):
        self.run(STEER, saying(reply))
        self.type(message, Keys.ENTER)
        self.wait_for_reply()

    def reload(self):
        self.browser.refresh()
        wait_until(lambda: self.all("#model option"))

    def show(self, *replies):
        """Opens a stored conversation, whose replies can be any text."""
        messages = [{"role": "user", "content": "Show me"}]
        messages += [{"role": "assistant", "content": reply} for reply in replies]
        self.run(STORE, json.dumps({"messages": messages}))
        self.reload()

    def give(self, how, name, file, type="image/png"):
        self.run(GIVE_FILE, how, name, type, list(file))

    def wait_for_images(self, selector, *files):
        script = (
            "return [...document.querySelectorAll(arguments[0])].map(e => e.naturalWidth && e.src)"
        )
        wait_until(lambda: self.run(script, f"{selector} img") == list(map(data_url, files)))

    def wait_for_stored_images(self, count):
        wait_until(lambda: self.browser.execute_async_script(COUNT_STORED_IMAGES) == count)

    def sent(self):
        return [message["content"] for message in self.run("return sent.messages")]


@pytest.fixture
def page(browser, server):
    page = Page(browser, server)
    wait_until(lambda: page.texts("#model") == ["thinker.gguf"])
    yield page
    assert browser.get_log("browser") == []  # No exception, and nothing against the policy.
    loaded = page.run("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert loaded and all(url.startswith(server.url + "/") for url in loaded)


def test_a_conversation(page):
    page.say("Hello", "AB</think>xyz")
    thought = page.last(".thought")
    assert page.last(".assistant > .text").text == "xyz" and not thought.is_displayed()
    page.last("summary").click()
    assert thought.text == "AB"
    page.last("#message").click()
    page.say("More", "</think>abc")
    assert page.sent() == ["Hello", "xyz", "More"]
    assert "12 tokens" in page.last(".speed").text and "tok/s" in page.last(".speed").text
    reused, _, prompt = page.last(".reuse").text.split()[:3]
    assert 0 < int(reused) < int(prompt)


def test_edit_and_regenerate(page):
    page.say("One", "</think>a")
    page.say("Two", "</think>b")
    page.run(STEER, saying("</think>c"))
    page.last(".regenerate").click()
    page.wait_for_reply()
    assert page.texts("li > .text") == ["One", "a", "Two", "c"] and page.sent() == [
        "One",
        "a",
        "Two",
    ]
    page.all(".edit")[0].send_keys(Keys.ENTER)
    page.say(" more", "</think>d")
    assert page.texts("li > .text") == ["One more", "d"] and page.sent() == ["One more"]
    page.last("#new").click()
    assert page.texts("li > .text") == [] and page.last("#welcome").is_displayed()


def test_text_stays_text(page):
    page.say(MARKUP, "&lp;")
    page.run(STEER, saying("<img src=x>") | {"reasoning_effort": "none"})
    page.type("Again", Keys.ENTER)
    page.wait_for_reply()
    assert page.texts(".thought")[0] == "&lp;"
    assert page.texts("li > .text") == [MARKUP, "", "Again", "<img src=x>"]
    assert page.texts("#conversations .open") == [MARKUP]


def test_a_reply_can_neither_run_nor_load(page):
    page.show(
        f'# {MARKUP}\n**{MARKUP}** `{MARKUP}`\n```"><b>\n{MARKUP}\n\nb\n```\n\n{MARKUP}',
        "[a](javascript:b) ![c](/health) <http://127.0.0.1/d> [e][f]\n\n[f]: /health",
        '<style>*{display:none}</style>\n\n<span class="maths">x</span> <code><iframe src=/>',
        r"$\href{/health}{a}$ $\includegraphics{/health}$ $\htmlId{message}{a}$ $<img src=x>$",
        r"$\def\a{\a\a}\a$ $\nonsense{<b>}$",
        ">" * 20000 + " deep",
    )
    active = "a, img, script, style, iframe, input, b, [id], [href], [src], [onerror]"
    assert page.all(f".text :is({active})") == []
    assert page.texts(".text pre") == [f"{MARKUP}\n\nb"] and page.texts(".text h4") == [MARKUP]
    texts = page.texts(".assistant > .text")
    assert texts[1].startswith("a (javascript:b) c (/health) <http://127.0.0.1/d> [e][f]")
    assert texts[2].startswith('<style>*{display:none}</style>\n<span class="maths">x</span>')
    assert texts[4] == r"\def\a{\a\a}\a \nonsense{<b>}" and texts[5].endswith("deep")
    assert page.browser.title == "thinker.gguf · gander"


def test_tables_and_lists(page):
    page.show("| Bird | Eggs |\n|---|--:|\n| *Goose*<br>Swan | 5 |\n\n3. a\n   - b\n4. [x] c")
    assert page.texts(".text th") == ["Bird", "Eggs"] and page.texts("td em") == ["Goose"]
    assert [cell.text for cell in page.all("td")] == ["Goose\nSwan", "5"]
    assert page.last("td").get_attribute("align") == "right"
    assert page.last(".text ol").get_attribute("start") == "3"
    assert page.texts(".text ol ul li") == ["b"] and page.texts(".text li")[-1] == "☑ c"


def test_a_bar_in_a_cell_loses_no_text(page):
    page.show("| a | b |\n|-|-|\n| `x || y` | $|z|$ |\n| $5 | $6 |\n| c | P(A|B) |\nd | e | f")
    cells = page.texts("td")
    assert cells[:1] + cells[2:] == ["x || y", "$5", "$6", "c", "P(A|B)", "d", "e | f"]
    assert page.texts("td annotation") == ["|z|"]


def test_maths(page):
    page.show(
        r"Let $a_1 * b_1 * c$ be \(x<y\), so $$\frac12$$ and \[\boxed{\mathbb{R}}\]",
        "So:\n$$\na\n=\nb\n- c\n$$\n1. Then\n   \\[\n   d \\\\ e\n   \\]",
        "It costs $5 or $10, or $5-$9. Run `echo $a$b`, and \\$x\\$.",
    )
    assert page.texts(".inline annotation") == ["a_1 * b_1 * c", "x<y"]
    displayed = [r"\frac12", r"\boxed{\mathbb{R}}", "a\n=\nb\n- c", r"d \\ e"]
    assert page.texts(".katex-display annotation") == displayed
    assert page.texts("li > .text")[-1] == "It costs $5 or $10, or $5-$9. Run echo $a$b, and $x$."
    loaded = "return [...document.fonts].filter(f => f.status == 'loaded').map(f => f.family)"
    wait_until(lambda: {"KaTeX_Math", "KaTeX_AMS"} <= set(page.run(loaded)))


@pytest.mark.parametrize("is_secure", [True, False])
def test_code_is_copied(page, is_secure):
    code = f"if a < b:\n    print({is_secure})"
    page.show(f"Try:\n```python\n{code}\n```")
    if not is_secure:  # As over plain HTTP to another machine.
        page.run("delete Navigator.prototype.clipboard")
    assert page.texts(".language") == ["python"]
    page.last(".code button").click()
    page.last("#message").click()

    def paste():
        page.last("#message").send_keys(Keys.CONTROL, "a", "v")
        return page.last("#message").get_property("value")

    wait_until(lambda: paste() == code)


def test_a_build_without_the_libraries_shows_plain_text(page):
    script = {"source": "Object.defineProperty(window, 'DOMPurify', { get() {}, set() {} })"}
    added = page.browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", script)
    page.show(f"**a**\n{MARKUP}")
    page.browser.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", added)
    assert page.last("li > .text").text == f"**a**\n{MARKUP}" and len(page.all(".text *")) == 1


def test_conversations_outlast_a_reload(page):
    page.say("One", "AB</think>a")
    page.last("#new").click()
    page.last("#open-settings").click()
    page.type("Be a goose.", Keys.TAB, Keys.TAB, Keys.ENTER)
    page.last("#message").click()
    page.say("Two", "</think>b")
    page.run("localStorage.setItem('gander.conversation.damaged', '{\"messages\": [1]}')")
    page.reload()
    assert page.texts("#conversations .open") == ["Two", "One"]
    assert page.texts("li > .text") == ["Two", "b"] and "tok/s" in page.last(".speed").text
    page.last("#conversations .open").click()
    assert page.texts(".thought") == ["AB"]
    page.say("More", "</think>c")
    assert page.sent() == ["One", "a", "More"]
    page.last("#conversations .open").click()
    page.say("Again", "</think>d")
    assert page.sent() == ["Be a goose.", "Two", "b", "Again"]
    page.all(".delete")[0].click()
    page.browser.switch_to.alert.accept()
    assert page.last("#welcome").is_displayed()
    page.reload()
    assert page.texts("#conversations .open") == ["One"] and page.texts("li > .text") == []


def test_full_storage_is_reported(page):
    page.run(
        """for (let size = 1 << 23, key = 0; size; key++)
             try { localStorage.setItem(key, "x".repeat(size)); } catch { size >>= 1; }"""
    )
    page.say("One", "</think>a")
    assert page.texts("li > .text") == ["One", "a"] and "not saved" in page.last("#problem").text


def test_a_model_is_picked(browser, serve, thinker, tmp_path):
    other = shutil.copy(thinker[0], tmp_path / "other.gguf")
    server = serve(thinker[0], other, *thinker[1:])
    names = [model["id"] for model in server.get("/v1/models").json()["data"]]
    page = Page(browser, server)
    wait_until(lambda: page.texts("#model option") == names)
    page.last("#model option").click()
    assert "loads with the first message" in page.last("#facts").text
    page.last("#message").click()
    page.say("One", "</think>a")
    assert page.texts("li > .text") == ["One", "a"]
    listed = server.get("/v1/models").json()["data"]
    assert [model["gander"]["loaded"] for model in listed] == [False, True]
    page.last("#new").click()
    page.all("#model option")[0].click()
    page.last("#message").click()
    page.say("Two", "</think>b")
    assert page.run("return sent.model") == names[0]
    page.last("#conversations .open").click()
    page.reload()
    assert page.last("#model").get_property("value") == names[1]


def test_an_embedding_model_is_not_the_first_pick(gander, browser, serve, thinker, tmp_path):
    page = Page(browser, serve(Embedder().write(tmp_path / "embedder", gander.path), *thinker))
    wait_until(lambda: page.texts("#model option") == ["embedder", "thinker.gguf"])
    assert page.last("#model").get_property("value") == "thinker.gguf"


def test_a_reply_streams_and_can_be_stopped(browser, serve, recurrent):
    server = serve(*recurrent)
    page = Page(browser, server)
    page.run(STEER, {"logit_bias": {str(ord("a") + 1): 100}, "max_tokens": 10**9, "temperature": 0})
    page.type("Go", Keys.ENTER)
    wait_until(lambda: "aaa" in page.texts("li > .text")[-1])
    assert page.last("#stop").is_displayed() and not page.last("#send").is_displayed()
    page.type(Keys.ESCAPE)
    page.wait_for_reply()
    server.wait_for(requests_running=0, abandoned_total=1)
    assert page.texts(".ending") == ["stopped"] and "aaa" in page.texts("li > .text")[-1]
    page.type("On", Keys.ENTER)
    wait_until(lambda: len(page.all("li > .text")) == 4 and "aaa" in page.texts("li > .text")[-1])
    page.reload()
    assert page.texts(".ending")[0] == "stopped" and "aaa" in page.texts("li > .text")[-1]


def test_it_asks_for_the_key_and_shows_errors(browser, serve, thinker):
    page = Page(browser, serve(*thinker, "--api-key", "sésame", "--context", 16))
    wait_until(page.last("#key").is_displayed)
    page.type("wrong", Keys.ENTER)
    wait_until(lambda: "refused" in page.last("#key-note").text)
    page.type("sésame", Keys.ENTER)
    wait_until(lambda: page.texts("#model") == ["thinker.gguf"])
    page.last("#openers button").click()
    wait_until(lambda: "context size" in page.last("#problem").text)
    stored = page.run("return JSON.stringify(localStorage)")
    assert "reverses a list" in stored and "sésame" not in stored


def test_settings_reach_the_request(page):
    page.last("#open-settings").click()
    page.type("Be a goose.", Keys.TAB)
    page.type("Off", Keys.TAB)
    page.type("0.5", Keys.TAB)
    page.type("2", Keys.ENTER)
    page.last("#message").click()
    page.say("Hi", "xyz")
    assert page.sent() == ["Be a goose.", "Hi"] and page.run("return sent.temperature") == 0.5
    assert (page.texts("li > .text")[-1], page.texts(".ending")) == ("xy", ["out of tokens"])


def test_it_fits_a_phone(page):
    phone = {"width": 320, "height": 600, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    page.say("o" * 80, "</think>xyz")
    right_edges = "return [...document.body.querySelectorAll('*')]"
    right_edges += ".map(element => element.getBoundingClientRect().right)"
    assert max(page.run(right_edges)) <= 320 and not page.last("#new").is_displayed()
    page.last("#open-list").click()
    assert max(page.run(right_edges)) <= 320
    page.last("#new").click()
    assert page.last("#welcome").is_displayed()
    page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@pytest.fixture(scope="module")
def seeing_server(gander, seer):
    with Server(gander, *seer) as running:
        yield running


@pytest.fixture
def seeing(browser, seeing_server):
    page = Page(browser, seeing_server)
    wait_until(page.last("#attach").is_displayed)
    yield page
    assert browser.get_log("browser") == []


def test_images_are_sent_shown_and_kept(seeing, tmp_path):
    page, (a, b, c) = seeing, (picture(seed) for seed in range(3))
    (tmp_path / "c.png").write_bytes(c)
    page.give("paste", MARKUP, a)
    page.give("drop", "b.png", b)
    page.last("#chooser").send_keys(str(tmp_path / "c.png"))
    page.wait_for_images("#attached", a, b, c)
    page.all("#attached .remove")[1].click()
    page.say("", "xyz")
    asked = [image_url(a), image_url(c), {"type": "text", "text": ""}]
    assert page.sent() == [asked] and page.all("#attached li") == []
    assert page.texts(".assistant > .text") == ["xyz"]
    assert page.texts("#conversations .open") == [MARKUP]

    page.wait_for_stored_images(2)
    page.reload()
    page.wait_for_images(".user", a, c)
    page.say("More", "abc")
    assert page.sent() == [asked, "xyz", "More"]

    page.all(".edit")[0].click()
    page.all(".user .remove")[0].click()
    page.say("Only", "d")
    assert page.sent() == [[image_url(c), {"type": "text", "text": "Only"}]]
    page.wait_for_stored_images(1)
    page.run("window.confirm = () => true")
    page.last("#conversations .delete").click()
    page.wait_for_stored_images(0)


def test_an_image_that_is_not_stored_is_reported(seeing):
    page = seeing
    page.run("IDBObjectStore.prototype.put = function () { this.transaction.abort(); }")
    page.give("paste", "a.png", picture(1))
    page.say("One", "a")
    wait_until(lambda: "images are not saved" in page.last("#problem").text)
    page.reload()
    wait_until(lambda: page.last(".user img").get_attribute("alt") == "a.png is missing")
    page.say("Two", "b")
    assert "a.png is missing" in page.last("#problem").text


def test_other_files_are_not_attached(seeing):
    seeing.give("drop", "a.gif", picture(1, format="GIF"), "image/gif")
    assert "a.gif" in seeing.last("#problem").text and seeing.all("#attached li") == []


def test_images_need_a_tower(page):
    page.give("drop", "a.png", picture(1))
    assert "cannot see images" in page.last("#problem").text
    assert page.all("#attached li") == [] and not page.last("#attach").is_displayed()
