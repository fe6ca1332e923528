"""The page in a real Chromium, which must be on PATH."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest

from hf_paged import PagedConfig, patch
from hf_paged.server.running import listen
from hf_paged.server.ui import routes
from tests.server.byte_model import TOKENIZER, byte_model, byte_tokenizer, saying, stock_text
from tests.server.live import PATIENCE, Gate, serving, wait_until
from tests.server.lora import save_adapters, with_adapters

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>é</b>'
_OFF_THE_NETWORK = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=_OFF_THE_NETWORK)
        yield launched
        launched.close()


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE * 1000)
    return expect(locator)


@contextmanager
def visiting(browser, server, width=1280):
    """The page, checked to have raised nothing, kept its policy and asked no other server."""
    with browser.new_page(viewport={"width": width, "height": 800}) as page:
        page.set_default_timeout(PATIENCE * 1000)
        faults, page.bodies = [], []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
        page.on("request", lambda sent: sent.post_data and page.bodies.append(sent.post_data_json))
        page.goto(f"{server.url}/ui")
        yield page
        assert faults == []


@pytest.fixture(scope="module")
def site():
    with serving(byte_model(), model_id=MARKUP) as client:
        yield client


@pytest.fixture
def page(browser, site):
    with visiting(browser, site) as page:
        yield page


def send(page, text, **settings):
    for label, value in settings.items():
        page.get_by_label(label.replace("_", " ")).first.fill(str(value))
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def reply(page, number=1):
    """That reply of the log, once it has ended."""
    found = page.locator("article.assistant").nth(number - 1)
    expect(found).to_have_attribute("aria-busy", "false")
    return found


def text_of(found):
    return found.locator(".text").first.text_content()


def stock_reply(stock, *texts, **settings):
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return stock_text(stock, prompt, **settings)


def make_it_say(page, text):
    """Adds a grammar to the page's requests, so that the real server streams this text."""

    def add_grammar(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"response_format": saying(text)}))

    page.route("**/v1/chat/completions", add_grammar)


def step_until(gate, page, is_met):
    """Lets the engine take one step at a time, for as long as the page does not show it."""
    while not is_met():
        if gate.is_waiting:
            gate.step()
        page.wait_for_timeout(300)


def test_a_conversation_gets_stocks_answers(page, site, stock):
    send(page, "Hello", Temperature=0, Max_tokens=12)
    first = text_of(reply(page))
    assert first == stock_reply(stock, "Hello", max_new_tokens=12)
    send(page, "the end")
    assert text_of(reply(page, 2)) == stock_reply(stock, "Hello", first, "the end", max_new_tokens=12)
    page.get_by_role("button", name="New chat").click()
    send(page, "Hello")
    assert text_of(reply(page)) == first


def test_the_sampling_settings_reach_the_server(page, site):
    for label, value in {"Top-p": "0.8", "Top-k": "20", "Min-p": "0.01"}.items():
        page.get_by_label(label).fill(value)
    send(page, "Hello", Temperature=1.5, Repetition=1.2, Seed=7, Max_tokens=12)
    settings = {"temperature": 1.5, "top_p": 0.8, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 7}
    same = site.ok("/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}], max_tokens=12, **settings)
    assert text_of(reply(page)) == same["choices"][0]["message"]["content"]
    assert page.bodies[0].items() >= settings.items()


def test_a_reply_streams_and_stop_frees_its_blocks(page, site):
    make_it_say(page, "a" * 200)
    with Gate(site.model) as gate:
        send(page, "Hello")
        step_until(gate, page, lambda: page.locator("article.assistant .text", has_text="aa").count())
        expect(page.locator("#running")).to_have_text("1")
        expect(page.locator("#map .owned").first).to_be_visible()
        step_until(gate, page, lambda: page.locator("#rate").text_content() != "0")
        page.get_by_role("button", name="Stop").click()
        expect(reply(page)).to_contain_text("Stopped")
        step_until(gate, page, lambda: not site.model.engine.stats().blocks_used)
    assert re.fullmatch("a{2,199}", text_of(reply(page)))
    expect(page.locator("#requests li").first).to_contain_text("stopped")
    expect(page.locator("#map .owned")).to_have_count(0)


def test_markup_stays_text(page):
    make_it_say(page, MARKUP)
    send(page, MARKUP)
    assert text_of(reply(page)) == text_of(page.locator("article.user")) == MARKUP
    expect(page.locator("#model")).to_have_text(MARKUP)
    assert (page.locator("img, #log b").count(), page.title()) == (0, "hf-paged")


def test_the_browser_refuses_to_parse_markup_in_the_page(browser, site):
    with browser.new_page() as page:
        page.goto(f"{site.url}/ui")
        attempt = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.message } }"
        assert "TrustedHTML" in page.evaluate(attempt)


def test_four_beams_share_blocks_while_they_run_and_can_be_seen_afterwards(page, site, stock):
    with Gate(site.model) as gate:
        page.get_by_role("button", name="Send four beams").click()
        step_until(gate, page, lambda: page.locator("#map .shared").count())
        expect(page.locator("#map .shared").first).to_have_text("4")
        expect(page.locator("article.assistant")).to_contain_text("Searching")
    texts = reply(page).locator(".text").all_text_contents()
    prompt = page.bodies[0]["messages"][0]["content"]
    assert (len(texts), texts[0]) == (4, stock_reply(stock, prompt, num_beams=4, max_new_tokens=48))
    newest = page.locator("#requests li").first
    expect(newest).to_contain_text(re.compile(r"finished.*4 sequences in \d+ blocks, not \d+"))
    shared, owned = newest.locator(".shared").first.bounding_box(), newest.locator(".owned").first.bounding_box()
    assert shared["height"] > 4 * owned["height"]


def test_a_long_prompt_is_found_the_second_time(page, site):
    for _ in range(2):  # Each click has a prompt of its own.
        page.get_by_role("button", name="New chat").click()
        page.get_by_role("button", name="Send a long prompt twice").click()
        reply(page, 2)
        assert page.bodies[-1] == page.bodies[-2]
    prompt = TOKENIZER.apply_chat_template(page.bodies[-1]["messages"], add_generation_prompt=True, return_dict=False)
    num_found = (len(prompt) - 1) // 16
    newest = page.locator("#requests li")
    expect(newest.first).to_contain_text(re.compile(f"finished{len(prompt)} in.*cache had {num_found * 16} prompt"))
    expect(newest.first.locator(".cached")).to_have_count(num_found)
    assert newest.nth(1).locator(".cached").count() <= 1 < num_found
    expect(page.locator("#prefix_hit_tokens")).to_have_text(f"{site.model.engine.stats().prefix_hit_tokens:,}")


def test_any_block_of_a_large_pool_can_be_shown(browser):
    model = patch(byte_model(), PagedConfig(num_blocks=1_000_000, frozen_weights=True))
    with serving(model) as site, visiting(browser, site) as page:
        expect(page.locator("#range")).to_have_text("Blocks 0 to 191 of 1,000,000")
        page.get_by_label("Page").fill("99999")
        expect(page.locator("#range")).to_have_text("Blocks 999,936 to 999,999 of 1,000,000")
        for letter in "abcd":
            site.generate(letter * 1000, max_new_tokens=1)
        page.get_by_label("Follow").check()
        expect(page.locator("#range")).to_have_text("Blocks 192 to 383 of 1,000,000")


def test_an_adapter_can_be_chosen(browser, stock, tmp_path):
    (flag, stocks), model = save_adapters(tmp_path, "sql", "poet"), byte_model()
    expected = [stock_reply(each, "Hello", max_new_tokens=12) for each in (stock, *stocks.values())]
    assert len(set(expected)) == 3
    with serving(model, **with_adapters(model, flag)) as site, visiting(browser, site) as page:
        for name, text in zip(("Default", *stocks), expected, strict=True):
            page.get_by_role("button", name="New chat").click()
            page.get_by_label("Adapter").select_option(label=name)
            send(page, "Hello", Temperature=0, Max_tokens=12)
            assert text_of(reply(page)) == text
        expect(reply(page)).to_contain_text("adapter poet")


def test_a_model_without_a_chat_template_continues_the_text(browser, stock):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    with serving(byte_model(), tokenizer, max_total_tokens=300) as site, visiting(browser, site) as page:
        send(page, "Hello", Temperature=0)
        assert text_of(reply(page)) == stock_text(stock, "Hello", max_new_tokens=75)
        page.get_by_role("button", name="Send a long prompt twice").click()
        expect(reply(page, 3)).to_contain_text("first token after")


def test_the_key_and_a_chat_by_keyboard_alone(browser):
    with serving(byte_model(), api_key="sésame") as site, visiting(browser, site) as page:
        keys = page.keyboard
        expect(page.get_by_label("API key")).to_be_focused()
        keys.type("wrong\n")
        expect(page.get_by_role("alert")).to_have_text("That is not this server's key.")
        assert not page.locator("main").is_visible()
        keys.type("sésame\n")
        expect(page.get_by_label("Message")).to_be_focused()
        with Gate(site.model):
            keys.type("one"), keys.press("Shift+Enter"), keys.type("two\n")
            expect(page.locator("article.user .text")).to_have_text("one\ntwo")
            keys.press("Escape")
            expect(reply(page)).to_contain_text("Stopped")
        reached = []
        while "page" not in reached:
            keys.press("Tab")
            reached.append(page.evaluate("document.activeElement.id || document.activeElement.name"))
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
        assert {"stop", "adapter", "beams", "temperature", "seed", "pause", "try-beams", "try-twice", "follow"} <= set(
            reached
        )
        for _ in reached[reached.index("try-twice") + 1 :]:
            keys.press("Shift+Tab")
        keys.press("Enter")
        expect(reply(page, 3)).to_contain_text("first token after")
        expect(page.locator("#try-twice")).to_be_focused()
        assert page.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [0, 0, ""]
        assert page.url == f"{site.url}/ui"


def test_nothing_overflows_a_narrow_screen(browser, site):
    with visiting(browser, site, width=320) as page:
        send(page, "x" * 250, Max_tokens=40)
        reply(page)
        page.get_by_role("button", name="Send four beams").click()
        reply(page, 2)
        expect(page.locator("#requests li").first).to_contain_text(re.compile("finished.*4 sequences"))
        rightmost = "Math.max(...[...document.querySelectorAll('body *')].map(x => x.getBoundingClientRect().right))"
        assert page.evaluate(rightmost) <= 320
        assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_errors_are_shown_and_lose_nothing(page, site):
    send(page, "Hello", Max_tokens=5000)
    expect(reply(page).locator(".error")).to_contain_text("--max-total-tokens")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    send(page, "Hello", Max_tokens=-1)
    expect(page.get_by_label("Max tokens")).to_be_focused()
    make_it_say(page, "a" * 200)
    with Gate(site.model) as gate:
        send(page, "Hello", Max_tokens=250)
        step_until(gate, page, lambda: page.locator("article.assistant .text", has_text="aa").count())
        gate.error = RuntimeError(MARKUP)
    expect(reply(page, 2).locator(".error")).to_contain_text(MARKUP)
    assert text_of(reply(page, 2)).startswith("aa")
    page.get_by_label("Message").press("Enter")
    assert text_of(reply(page, 3)) == "a" * 200
    assert [len(body["messages"]) for body in page.bodies] == [1, 1, 1]


def test_the_server_goes_away_and_another_comes(browser, monkeypatch):
    with serving(byte_model(), model_id="first") as site, visiting(browser, site) as page:
        make_it_say(page, "a" * 200)
        with Gate(site.model) as gate:
            send(page, "Hello")
            step_until(gate, page, lambda: page.locator("article.assistant .text", has_text="aa").count())
            site.server.should_exit = True
            for connection in list(site.server.server_state.connections):  # As when the process is killed.
                connection.loop.call_soon_threadsafe(connection.transport.abort)
            expect(reply(page).locator(".error")).to_contain_text("connection to the server was lost")
        expect(page.get_by_role("status")).to_contain_text("does not answer")
        monkeypatch.setattr("tests.server.live.listen", lambda address, _: listen(address, site.port))
        with serving(byte_model(), model_id="second"):
            expect(page.locator("#model")).to_have_text("second")
            expect(page.get_by_role("status")).to_have_text("Live")
            page.get_by_label("Message").press("Enter")
            assert text_of(reply(page, 2)) == "a" * 200


def test_a_paused_or_hidden_page_lets_go_of_the_engine(page, site, monkeypatch):
    monkeypatch.setattr(routes, "WATCH_SECONDS", 1)
    client = site.model.engine.client
    page.get_by_role("button", name="Pause").click()
    wait_until(lambda: client.watcher is None)
    page.get_by_role("button", name="Resume").click()
    wait_until(lambda: client.watcher)
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    wait_until(lambda: client.watcher is None)
