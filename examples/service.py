"""A web service: one compiled program answers every request, each on its own thread.

python examples/service.py 8000
curl localhost:8000/risk -d '{"uses": [["bike", "wheel"], ["wheel", "hub"]], "late": {"hub": 0.3}}'

`/risk` answers in JSON, and `/report` with a page that has each row's proof.
"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

import neurodl

# The timeout bounds the time for which one large request occupies its thread.
PROGRAM = neurodl.compile(
    """
    type uses(assembly: String, part: String), late(part: String)

    rel held_up(part) = late(part)
    rel held_up(assembly) = uses(assembly, part) and held_up(part)
    query held_up
    """,
    timeout=5,
    quiet=True,
)
FORMATS = {"/risk": ("json", "application/json"), "/report": ("html", "text/html; charset=utf-8")}
MAX_BODY_BYTES = 1 << 20


class Order(msgspec.Struct):
    """The body of a request."""

    uses: list[tuple[str, str]]
    late: dict[str, float]


class Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self):
        size = self.headers.get("Content-Length", "")
        if not size.isdecimal() or int(size) > MAX_BODY_BYTES:
            return self.send_text(413, f"send a Content-Length of at most {MAX_BODY_BYTES}")
        body = self.rfile.read(int(size))
        if self.path not in FORMATS:
            return self.send_text(404, f"post to {' or '.join(FORMATS)}")
        format_, media_type = FORMATS[self.path]
        try:
            order = msgspec.json.decode(body, type=Order)
            late = neurodl.Facts(list(order.late), probabilities=list(order.late.values()))
            self.send_text(200, PROGRAM.run({"uses": order.uses, "late": late}).render(format_), media_type)
        except (msgspec.DecodeError, UnicodeError, neurodl.DataError) as error:
            self.send_text(400, str(error))
        except neurodl.LimitError as error:
            self.send_text(503, str(error))

    def send_text(self, status, text, media_type="text/plain; charset=utf-8"):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000), Handler) as server:
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
