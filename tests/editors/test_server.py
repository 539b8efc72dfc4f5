"""Runs `neurodl lsp` as a subprocess, and sends it the requests of an editor."""

import json
import subprocess
import sys
import threading
from itertools import count

import pytest

PROGRAM = """import "shared.ndl"
const LIMIT = 3
type Shape = Dot() | Ring(f32)
rel far(a, b) = road(a, b, km) and km > LIMIT // \u2028
rel far(a, c) = far(a, b) and far(b, c)
rel named("🚲🚲", $string_length(town)) = far(town, _)
rel busiest = count(t: far(t, _))
rel ring(new Ring(1.5)) = range<u8>(0, 2, _)
rel lit(RED)
"""
SHARED = "type Lamp = RED | GREEN\ntype road(start: String, end: String, km: u32)\n"


class LspClient:
    def __init__(self, directory, capabilities):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "neurodl", "lsp", "--stdio"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.watchdog = threading.Timer(120, self.process.kill)
        self.watchdog.start()
        self.request_ids, self.notifications = count(1), []
        self.capabilities = self.send_request(
            "initialize", processId=None, rootUri=directory.as_uri(), capabilities=capabilities
        )["capabilities"]
        self.send_notification("initialized")

    def send_message(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def receive_message(self):
        headers = dict(line.split(b": ") for line in iter(self.process.stdout.readline, b"\r\n"))
        return json.loads(self.process.stdout.read(int(headers[b"Content-Length"])))

    def send_notification(self, method, **params):
        self.send_message(method=method, params=params)

    def send_request(self, method, **params):
        self.send_message(id=(request_id := next(self.request_ids)), method=method, params=params or None)
        while (message := self.receive_message()).get("id") != request_id:
            self.notifications.append(message)
        return message["result"]

    def open_document(self, uri, text):
        document = {"uri": uri, "languageId": "neurodl", "version": 1, "text": text}
        self.send_notification("textDocument/didOpen", textDocument=document)

    def change_document(self, uri, text):
        self.send_notification(
            "textDocument/didChange", textDocument={"uri": uri, "version": 2}, contentChanges=[{"text": text}]
        )

    def wait_for_diagnostics(self, uri):
        while True:
            params = (self.notifications.pop(0) if self.notifications else self.receive_message())["params"]
            if params.get("uri") == uri:
                return params["diagnostics"]

    def request_at_position(self, method, uri, position):
        return self.send_request(f"textDocument/{method}", textDocument={"uri": uri}, position=position)

    def stop_server(self):
        self.send_request("shutdown")
        self.send_message(method="exit")
        errors = self.process.communicate()[1]
        self.watchdog.cancel()
        assert (self.process.returncode, errors) == (0, b"")


def find_position(text, marked):
    """Return the position, in UTF-16 units, of the `^` in `marked`, which is otherwise a substring of `text`."""
    before = text[: text.index(marked.replace("^", "")) + marked.index("^")]
    return {"line": before.count("\n"), "character": len(before.rpartition("\n")[2].encode("utf-16-le")) // 2}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    client = LspClient(tmp_path_factory.mktemp("root"), {})
    yield client
    client.stop_server()


@pytest.fixture
def main_uri(client, tmp_path):
    directory = tmp_path / "my rules #1"
    directory.mkdir()
    (directory / "shared.ndl").write_text(SHARED)
    client.open_document(uri := (directory / "main.ndl").as_uri(), PROGRAM)
    yield uri
    client.send_notification("textDocument/didClose", textDocument={"uri": uri})


def test_diagnostics_follow_the_edits(client, tmp_path):
    uri, text = (tmp_path / "a.ndl").as_uri(), 'rel a(1)\r\nrel b("🚲", $abz(x)) = a(x)\r\n'
    client.open_document(uri, text)
    [diagnostic] = client.wait_for_diagnostics(uri)
    assert diagnostic["range"] == {"start": find_position(text, "^$abz"), "end": find_position(text, "$abz^")}
    assert (diagnostic["severity"], diagnostic["code"][0]) == (1, "E") and "did you mean `$abs`" in diagnostic[
        "message"
    ]
    client.change_document(uri, "rel a(1, 2)\nrel b(x) = a(x, y)")
    assert [diagnostic["severity"] for diagnostic in client.wait_for_diagnostics(uri)] == [2]
    client.send_notification("textDocument/didClose", textDocument={"uri": uri})
    assert client.wait_for_diagnostics(uri) == []


def test_an_open_import_is_read_from_the_editor(client, main_uri):
    assert [diagnostic for diagnostic in client.wait_for_diagnostics(main_uri) if diagnostic["severity"] == 1] == []
    client.open_document(shared := main_uri.replace("main", "shared"), SHARED.replace("u32", "u33"))
    [diagnostic] = [diagnostic for diagnostic in client.wait_for_diagnostics(main_uri) if diagnostic["severity"] == 1]
    assert diagnostic["range"]["start"] == find_position(PROGRAM, '^"shared') and "u33" in diagnostic["message"]
    assert diagnostic["relatedInformation"][0]["location"]["uri"] == shared


def test_hover(client, main_uri):
    for marked, expected in {
        "and k^m >": "km: u32",
        "> ^LIMIT": "const LIMIT = 3",
        "= ro^ad(": "type road(start: String, end: String, km: u32)",
        "and ^far(b": "type far(a: String, b: String)",
        "length(^town": "town: String",
        "$string_^length": "$string_length(String) -> usize",
        "^busiest": "usize)",
        "^count": "count",
        "new ^Ring": "Ring(f32)",
        "type Sh^ape": "type Shape = Dot() | Ring(f32)",
        "^range<": "range(bound ",
        "lit(^RED": "const RED: Lamp = 0",
    }.items():
        hover_text = client.request_at_position("hover", main_uri, find_position(PROGRAM, marked))["contents"]["value"]
        assert expected in hover_text.split("\n")[1], marked
    hover_range = client.request_at_position("hover", main_uri, find_position(PROGRAM, "length(^town"))["range"]
    assert hover_range == {
        "start": find_position(PROGRAM, "length(^town"),
        "end": find_position(PROGRAM, "length(town^"),
    }
    assert client.request_at_position("hover", main_uri, find_position(PROGRAM, "c^onst")) is None
    assert client.request_at_position("hover", main_uri, {"line": 99, "character": 99}) is None


def test_hover_on_a_local_variable_that_hides_a_group(client, main_uri):
    client.change_document(main_uri, text := PROGRAM + "rel n(t, k) = k := count(t: road(_, _, t) where t: far(t, _))")
    assert (
        "t: u32"
        in client.request_at_position("hover", main_uri, find_position(text, "_, ^t) where"))["contents"]["value"]
    )


def test_definition(client, main_uri):
    def get_definitions(marked):
        locations = client.request_at_position("definition", main_uri, find_position(PROGRAM, marked))
        return [(location["uri"], location["range"]["start"]) for location in locations]

    shared = main_uri.replace("main", "shared")
    assert get_definitions("= ro^ad(") == [(shared, find_position(SHARED, "^road"))]
    assert get_definitions("lit(^RED") == [(shared, find_position(SHARED, "^RED"))]
    assert get_definitions('"sha^red') == [(shared, {"line": 0, "character": 0})]
    assert get_definitions("= ^far(town") == [(main_uri, find_position(PROGRAM, f"^far(a, {end})")) for end in "bc"]
    assert get_definitions("length(^town") == [(main_uri, find_position(PROGRAM, "far(^town"))]
    assert get_definitions("new ^Ring") == [(main_uri, find_position(PROGRAM, "^Ring(f32"))]


def test_hover_works_despite_a_syntax_error(client, main_uri):
    client.change_document(main_uri, text := PROGRAM + "rel half(x) = far(x, \n")
    assert (
        "km: u32" in client.request_at_position("hover", main_uri, find_position(text, "and k^m"))["contents"]["value"]
    )
    assert client.send_request("textDocument/formatting", textDocument={"uri": main_uri}, options=OPTIONS) is None


OPTIONS = {"tabSize": 4, "insertSpaces": True}


def test_formatting(client):
    client.open_document(uri := "untitled:Untitled-1", text := 'rel a( 1 )\nrel  b("🚲")')
    [edit] = client.send_request("textDocument/formatting", textDocument={"uri": uri}, options=OPTIONS)
    assert edit["range"] == {"start": find_position(text, "^rel a"), "end": find_position(text, '")^')}
    assert edit["newText"] == 'rel a(1)\nrel b("🚲")\n'


def test_completion(client, main_uri):
    client.change_document(main_uri, text := PROGRAM + "rel z($string_u")
    items = {
        item["label"]: item
        for item in client.request_at_position("completion", main_uri, find_position(text, "$string_u^"))
    }
    assert items["$string_upper"]["textEdit"]["range"]["start"] == find_position(text, "^$string_u")
    assert "road" not in items
    assert "road" in [
        item["label"] for item in client.request_at_position("completion", main_uri, find_position(text, "z(^"))
    ]


def test_utf8_position_encoding(tmp_path):
    client = LspClient(tmp_path, {"general": {"positionEncodings": ["utf-8"]}})
    client.open_document(uri := (tmp_path / "a.ndl").as_uri(), 'rel a("🚲", x)')
    starts = [diagnostic["range"]["start"]["character"] for diagnostic in client.wait_for_diagnostics(uri)]
    client.stop_server()
    assert (client.capabilities["positionEncoding"], starts) == ("utf-8", [14])
