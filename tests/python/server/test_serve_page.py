"""The chat page, in headless Chromium."""

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from serving import saying, wait_until

# Adds fields to the page's requests, so that a random model says what a test needs.
STEER = """
const fields = arguments[0];
window.realFetch ??= window.fetch;
window.fetch = (path, options) => {
  window.sent = JSON.parse(options.body);
  return realFetch(path, { ...options, body: JSON.stringify({ ...sent, ...fields }) });
};
"""
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


class Page:
    def __init__(self, browser, server):
        self.browser, self.run = browser, browser.execute_script
        browser.get(server.url)
        browser.get_log("browser")

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def last(self, selector):
        return self.all(selector)[-1]

    def texts(self, selector):
        return [element.get_property("textContent") for element in self.all(selector)]

    def type(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def wait_for_reply(self):
        wait_until(lambda: not self.all(".live"))

    def say(self, message, reply):
        self.run(STEER, saying(reply))
        self.type(message, Keys.ENTER)
        self.wait_for_reply()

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
    assert page.last(".assistant .text").text == "xyz" and not thought.is_displayed()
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
    assert page.texts(".text") == ["One", "a", "Two", "c"] and page.sent() == ["One", "a", "Two"]
    page.all(".edit")[0].send_keys(Keys.ENTER)
    page.say(" more", "</think>d")
    assert page.texts(".text") == ["One more", "d"] and page.sent() == ["One more"]
    page.last("#clear").click()
    assert page.texts(".text") == [] and page.last("#welcome").is_displayed()


def test_text_stays_text(page):
    page.say(MARKUP, "&lp;")
    page.run(STEER, saying("<img src=x>") | {"reasoning_effort": "none"})
    page.type("Again", Keys.ENTER)
    page.wait_for_reply()
    assert page.texts(".thought")[0] == "&lp;"
    assert page.texts(".text") == [MARKUP, "", "Again", "<img src=x>"]
    source = f"# {MARKUP}\n**{MARKUP}** `{MARKUP}` [a](javascript:b)\n```html\n{MARKUP}\n\nb\n```"
    page.browser.execute_async_script(
        """const [source, done] = arguments;
        import("/page/markdown.js").then(({ renderMarkdown }) =>
          done(renderMarkdown(document.querySelector(".assistant .text"), source)));""",
        source,
    )
    tags = [element.tag_name for element in page.all(".text *")]
    assert tags == ["h4", "p", "strong", "code", "pre", "code", "p"]
    assert page.texts(".text pre") == [f"{MARKUP}\n\nb"]


def test_a_reply_streams_and_can_be_stopped(browser, serve, recurrent):
    server = serve(*recurrent)
    page = Page(browser, server)
    page.run(STEER, {"logit_bias": {str(ord("a") + 1): 100}, "max_tokens": 10**9, "temperature": 0})
    page.type("Go", Keys.ENTER)
    wait_until(lambda: "aaa" in page.texts(".text")[-1])
    assert page.last("#stop").is_displayed() and not page.last("#send").is_displayed()
    page.type(Keys.ESCAPE)
    page.wait_for_reply()
    server.wait_for(requests_running=0, abandoned_total=1)
    assert page.texts(".ending") == ["stopped"] and "aaa" in page.texts(".text")[-1]


def test_it_asks_for_the_key_and_shows_errors(browser, serve, thinker):
    page = Page(browser, serve(*thinker, "--api-key", "sésame", "--context", 16))
    wait_until(page.last("#key").is_displayed)
    page.type("wrong", Keys.ENTER)
    wait_until(lambda: "refused" in page.last("#key-note").text)
    page.type("sésame", Keys.ENTER)
    wait_until(lambda: page.texts("#model") == ["thinker.gguf"])
    page.last("#openers button").click()
    wait_until(lambda: "context size" in page.last("#problem").text)


def test_settings_reach_the_request(page):
    page.last("#open-settings").click()
    page.type("Be a goose.", Keys.TAB)
    page.type("Off", Keys.TAB)
    page.type("0.5", Keys.TAB)
    page.type("2", Keys.ENTER)
    page.last("#message").click()
    page.say("Hi", "xyz")
    assert page.sent() == ["Be a goose.", "Hi"] and page.run("return sent.temperature") == 0.5
    assert (page.texts(".text")[-1], page.texts(".ending")) == ("xy", ["out of tokens"])


def test_it_fits_a_phone(page):
    phone = {"width": 320, "height": 600, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    page.say("o" * 80, "</think>xyz")
    right_edges = "return [...document.body.querySelectorAll('*')]"
    right_edges += ".map(element => element.getBoundingClientRect().right)"
    assert max(page.run(right_edges)) <= 320
    page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
