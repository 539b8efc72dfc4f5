"""Reports in Chromium, which is driven through the DevTools protocol on its debugging pipe."""

import itertools
import json
import os
import shutil
import subprocess

import pytest
from PIL import Image

import neurodl

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
]

pytestmark = pytest.mark.skipif(not CHROMIUM or os.name != "posix", reason="no Chromium is on the PATH")


class Browser:
    def __init__(self, profile):
        flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # The browser reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", CHROMIUM, *flags, "about:blank"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.message_ids, self.session, self.events = itertools.count(1), {}, []
        target = self.call_method("Target.createTarget", url="about:blank")
        self.session = self.call_method("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call_method(f"{domain}.enable")

    def receive_message(self):
        data = bytearray()
        while (byte := self.process.stdout.read(1)) != b"\0":
            assert byte, "the browser has exited"
            data += byte
        self.events.append(json.loads(data))
        return self.events[-1]

    def call_method(self, method, **params):
        message = {"id": next(self.message_ids), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self.receive_message()).get("id") != message["id"]:
            pass
        return reply["result"]

    def get_events(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open_page(self, path):
        self.events.clear()
        loader = self.call_method("Page.navigate", url=path.as_uri())["loaderId"]
        self.call_method("Page.setLifecycleEventsEnabled", enabled=True)
        while (loader, "load") not in [(e["loaderId"], e["name"]) for e in self.get_events("Page.lifecycleEvent")]:
            self.receive_message()

    def evaluate_script(self, script):
        return self.call_method("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)["result"][
            "value"
        ]

    def map_elements(self, selector, script="e.innerText"):
        return self.evaluate_script(f"Promise.all([...document.querySelectorAll({selector!r})].map(e => {script}))")

    def click_element(self, selector):
        self.map_elements(selector, 'e.scrollIntoView({block: "center"})')
        [box] = self.map_elements(selector, "e.getBoundingClientRect().toJSON()")
        for kind in ("mousePressed", "mouseReleased"):
            x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
            self.call_method("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def close(self):
        self.session = {}
        self.call_method("Browser.close")
        self.process.communicate(timeout=30)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that opens a program's report. The page must raise no error and request no other URL."""
    path = tmp_path / "report.html"

    def open_report(source, facts=None):
        neurodl.compile(source).run(facts, output=str(path))
        browser.open_page(path)

    yield open_report
    assert not browser.get_events("Runtime.exceptionThrown", "Log.entryAdded")
    urls = {event["request"]["url"] for event in browser.get_events("Network.requestWillBeSent")}
    assert {url for url in urls if not url.startswith("data:")} == {path.as_uri()}


def test_columns_sort_by_value_and_a_proof_follows_its_row(browser, open_report):
    big = 2**62
    open_report(f"""type size(name: String, n: i64)
        rel size = {{0.5::("a", {big + 1}), 0.00001::("b", 10), 0.25::("c", 9), 0.75::("d", {big})}}""")
    names = "tbody tr:not(.proof) td:first-child"
    for column, order in ((2, "cbda"), (2, "adbc"), (3, "bcad")):
        browser.click_element(f"th:nth-child({column}) button")
        assert browser.map_elements(names) == list(order)

    browser.click_element("tbody tr:first-child .why button")
    browser.click_element("th:nth-child(1) button")
    [proof] = browser.map_elements("tbody tr:nth-child(3).proof")
    assert 'size("b", 10)' in proof
    browser.click_element("tbody tr:nth-child(2) .why button")
    assert not browser.map_elements(".proof")


def test_thumbnails_and_a_chart_are_drawn(browser, open_report):
    photos = neurodl.Facts([(1, Image.new("RGB", (900, 600), "teal"))], probabilities=0.75)
    open_report("type photo(id: i32, img: Tensor) rel total(n) = n := count(i: photo(i, _))", {"photo": photos})
    browser.click_element("#r0 .why button")
    assert browser.map_elements("img", "e.decode().then(() => e.naturalWidth)") == [168, 168]
    none, one = browser.map_elements("svg rect", "e.getBoundingClientRect().height")
    assert one == pytest.approx(3 * none, rel=0.01)


def test_data_stays_text(browser, open_report):
    texts = ["</template></td><script>document.title = 1</script>", '"><img src=x>', "<!-- &amp; é"]
    open_report("type said(text: String) rel heard(t) = said(t) query heard", {"said": texts})
    assert browser.map_elements("tbody td:first-child") == sorted(texts)
    browser.click_element("tbody tr:last-child .why button")
    assert f'said("{texts[0]}")' in browser.map_elements(".proof")[0]
    assert browser.evaluate_script("[document.title, document.scripts.length, document.images.length]") == [
        "Results",
        1,
        0,
    ]


def test_the_filter_hides_rows_with_their_proofs(browser, open_report):
    open_report('rel town = {("Évora", 1.23456), ("Bern", 12345.678), ("<b>", 0.5)}\nquery town order by column2 desc')
    assert browser.map_elements("td.number", "[e.innerText, e.title]") == [
        ["12345.68", "12345.678"],
        ["1.235", "1.23456"],
        ["0.5", ""],
    ]
    browser.click_element("tbody tr:first-child button")
    browser.click_element("#filter")
    browser.call_method("Input.insertText", text="1.2 éVO")
    assert browser.map_elements("tbody > tr", "e.checkVisibility()") == [False, False, True, False]
    assert browser.map_elements("output") == ["1 of 3 shown"]
    browser.map_elements("#filter", "e.select()")
    browser.call_method("Input.insertText", text=" ")
    assert browser.map_elements("tbody > tr", "e.checkVisibility()") == [True] * 4
