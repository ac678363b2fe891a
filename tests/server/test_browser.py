"""The playground and the API docs, in headless Chromium."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from engine.server.access import Access
from engine.server.routes import MODEL_ROUTES
from tests.support.serving import serving, tiny_engine, url, wait_until

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = [
    pytest.mark.browser,
    pytest.mark.hub,
    pytest.mark.skipif(
        not (CHROMIUM and DRIVER and shutil.which("curl")), reason="needs chromium, chromedriver and curl"
    ),
]

KEY = "secret"
AWKWARD = """<img src=x> it's "$HOME" `id` \\n é"""
# JavaScript's own objects would reorder these keys and round this number.
STATE = json.dumps({"2": AWKWARD, "1": [None, True, 12345678901234567891]})
QUESTIONS = {
    "<b>": {"type": "choice", "instructions": AWKWARD, "criteria": {"9": "a: b", "1": None, AWKWARD: None}},
    "q2": {"type": "score", "criteria": ["<i>low</i>", AWKWARD]},
}


class Page:
    def __init__(self, browser, address):
        self.browser = browser
        browser.get(address)

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return [node.text for node in self.all(selector)]

    def click(self, selector):
        self.all(selector)[-1].click()

    def type(self, selector, text):
        field = self.all(selector)[-1]
        field.clear()
        field.send_keys(text)

    def ask(self):
        self.click("#ask")
        wait_until(lambda: self.all("#result[aria-busy=false]"))

    def loaded(self):
        return self.browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")


@pytest.fixture(scope="module")
def base_url():
    with serving(tiny_engine(), Access(keys=(KEY,))) as client:
        yield url(client)


@pytest.fixture(scope="module")
def browser(base_url):
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in ("headless", "disable-gpu", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium will not start as root with it
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        yield browser


@pytest.fixture
def page(browser, base_url):
    return Page(browser, base_url)


@pytest.fixture
def edited(page):
    page.type("#key", KEY)
    page.click("option[value=json]")
    page.type("#state", STATE)
    for remove in page.all(".remove"):
        remove.click()
    page.click("[data-add=choice]")
    page.type(".instructions", AWKWARD)
    page.type(".criteria", f"9: a: b\n1\n\n{AWKWARD}")
    page.click("[data-add=score]")
    page.type(".criteria", f"<i>low</i>\n{AWKWARD}")
    page.type(".question:first-child .name", "<b>")
    return page


def test_the_example_is_answered_once_the_key_is_given(page, base_url):
    page.ask()
    assert "API key" in page.texts(".failure")[0]
    page.type("#key", KEY)
    page.ask()
    assert page.texts(".answer code") == ["churn", "team", "urgency"]
    server, round_trip = (float(text.removesuffix(" ms")) for text in page.texts("dd")[:2])
    assert 0 < server <= round_trip
    assert all(address.startswith(f"{base_url}/") for address in page.loaded())


def test_bars_show_the_engines_probabilities_and_text_stays_text(edited):
    edited.ask()
    reply = tiny_engine().system_one(json.loads(STATE), QUESTIONS)
    low, high = reply.scores["q2"].probabilities.values()
    expected = {**reply.choices["<b>"].probabilities, "0 · <i>low</i>": low, f"1 · {AWKWARD}": high}
    labels, track = edited.texts(".label"), edited.all(".track")[0].rect["width"]
    percents = [float(text.removesuffix("%")) / 100 for text in edited.texts(".percent")]
    assert dict(zip(labels, percents, strict=True)) == pytest.approx(expected, abs=1e-3)
    assert [fill.rect["width"] / track for fill in edited.all(".fill")] == pytest.approx(percents, abs=0.01)
    assert not edited.all("img, b, i")


def test_copied_code_sends_the_same_request_and_holds_no_key(edited):
    expected = tiny_engine().system_one(json.loads(STATE), QUESTIONS)
    snippets = {}
    for language in ("curl", "python"):
        edited.click(f"option[value={language}]")
        edited.click("#copy")
        paste = (Keys.COMMAND if sys.platform == "darwin" else Keys.CONTROL) + "v"
        edited.type("#state", paste)
        snippets[language] = edited.all("#state")[0].get_property("value")
        edited.type("#state", STATE)

    for shell, code in [("sh", snippets["curl"]), (sys.executable, snippets["python"])]:
        assert KEY not in code
        env = {"PATH": os.environ["PATH"], "TYPESAFE_API_KEY": KEY}
        reply = json.loads(subprocess.check_output([shell, "-c", code], env=env))
        assert reply["usage"]["input_tokens"] == expected.usage.input_tokens
        assert reply["answers"]["<b>"]["probabilities"] == pytest.approx(
            expected.choices["<b>"].probabilities, abs=1e-4
        )


def test_mistakes_are_explained(page):
    page.type("#key", KEY)
    page.type(".name", "team")
    page.ask()
    assert "'team' appears twice" in page.texts(".failure")[0]
    page.click("option[value=json]")
    page.ask()
    assert "not valid JSON" in page.texts(".failure")[0]


def test_the_docs_list_every_route_and_load_nothing_from_elsewhere(browser, base_url):
    page = Page(browser, f"{base_url}/docs")
    wait_until(lambda: page.all("[data-path]"))
    assert {node.get_attribute("data-path") for node in page.all("[data-path]")} > set(MODEL_ROUTES)
    assert all(address.startswith(f"{base_url}/") for address in page.loaded())
