"""A registry with no images, which says so only to ann, whose password is `secret`."""

import base64
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EXPECTED = "Basic " + base64.b64encode(b"ann:secret").decode()


class Registry(BaseHTTPRequestHandler):
    def do_HEAD(self) -> None:
        self.send_response(404 if self.headers["Authorization"] == EXPECTED else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')
        self.end_headers()


server = ThreadingHTTPServer(("127.0.0.1", 0), Registry)
print(server.server_port, flush=True)
server.serve_forever()
