import contextlib
import http.server
import json
import threading
from urllib.parse import parse_qsl, urlsplit

import pytest

from laststep_cli.cluster.connection import Connection
from tests.cli.project import Project


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Project(tmp_path.resolve() / "my project")) as project:
        yield project


class ScriptedServer(http.server.BaseHTTPRequestHandler):
    """Records each request, and answers it with the next of the server's `responses`."""

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((url.path, dict(parse_qsl(url.query)), self.headers))
        status, body = self.server.responses.pop(0)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode() + b"\n")


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), ScriptedServer) as server:
        server.requests, server.responses = [], []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def connect(server, tmp_path):
    def connect(*responses, scheme="http"):
        server.responses += responses
        (tmp_path / "token").write_text("secret\n")
        cluster = {"server": f"{scheme}://127.0.0.1:{server.server_port}/"}
        config = {
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"tokenFile": str(tmp_path / "token")}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        return Connection(str(tmp_path / "config"), "c", "team")

    return connect
