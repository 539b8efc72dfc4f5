"""The web service of `examples/service.py`, in a separate process."""

import html
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

SERVICE = Path(__file__).parents[2] / "examples" / "service.py"


@pytest.fixture(scope="module")
def post():
    with subprocess.Popen([sys.executable, SERVICE, "0"], stdout=subprocess.PIPE, text=True) as server:
        port = int(server.stdout.readline().rpartition(":")[2])

        def send_post(path, body):
            with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                connection.request("POST", path, json.dumps(body))
                response = connection.getresponse()
                return response.status, response.read().decode()

        yield send_post
        server.terminate()


def test_concurrent_requests_are_isolated(post):
    def request_risk(n):
        order = {"uses": [[f"bike {n}", "hub"], [f"bike {n}", "rim"]], "late": {"hub": n / 20, "rim": 0.5}}
        status, text = post("/risk", order)
        assert status == 200
        return json.loads(text)["held_up"][0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(request_risk, range(20))) == [
            {"tuple": [f"bike {n}"], "probability": pytest.approx(0.5 + n / 40)} for n in range(20)
        ]


def test_a_report_escapes_its_data(post):
    status, page = post("/report", {"uses": [["<b>", "hub"]], "late": {"hub": 0.3}})
    assert status == 200 and 'held_up("<b>")' in html.unescape(page) and "&lt;b&gt;" in page


def test_bad_requests(post):
    assert post("/risk", {"uses": "parts.csv", "late": {}})[0] == 400
    assert post("/risk", {"uses": [], "late": {"hub": 7}})[0] == 400
    assert post("/other", {})[0] == 404
