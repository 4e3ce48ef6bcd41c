"""The three metadata services on loopback, with their documented headers and status codes."""

import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class Service:
    """`items` maps a path to its body. With `outage` set, every answer has that status."""

    def __init__(self):
        self.items = {}
        self.outage = None
        self.requests = []
        service = self

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                url = urlsplit(self.path)
                service.requests.append((self.command, url.path))
                status, body = (service.outage, "unavailable")
                if not status:
                    query = {key: value for key, (value,) in parse_qs(url.query).items()}
                    status, body = service.answer(self.command, url.path, query, self.headers)
                data = (body if isinstance(body, str) else json.dumps(body)).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_PUT = do_POST = respond

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def item(self, path, prefix):
        name = path.removeprefix(prefix)
        return (200, self.items[name]) if name in self.items else (404, "Not Found")


class AwsService(Service):
    """IMDSv2 only. Clearing `tokens` makes them expire."""

    def __init__(self):
        super().__init__()
        self.tokens = set()
        self.items["events/maintenance/scheduled"] = []

    def answer(self, method, path, query, headers):
        if (method, path) == ("PUT", "/latest/api/token"):
            if not 1 <= int(headers.get("X-aws-ec2-metadata-token-ttl-seconds", 0)) <= 21600:
                return 400, "Bad Request"
            self.tokens.add(token := secrets.token_urlsafe())
            return 200, token
        if headers.get("X-aws-ec2-metadata-token") not in self.tokens:
            return 401, "Unauthorized"
        return self.item(path, "/latest/meta-data/")


class GcpService(Service):
    def __init__(self):
        super().__init__()
        self.items |= {"preempted": "FALSE", "maintenance-event": "NONE"}

    def answer(self, method, path, query, headers):
        if headers.get("Metadata-Flavor") != "Google":
            return 403, "Missing Metadata-Flavor:Google header"
        status, body = self.item(path, "/computeMetadata/v1/instance/")
        return (503 if isinstance(body, dict) and "error" in body else status), body


class AzureService(Service):
    MACHINE = "aks-gpu-123-vmss_2"

    def __init__(self):
        super().__init__()
        self.events = []

    def answer(self, method, path, query, headers):
        if headers.get("Metadata") != "true" or "api-version" not in query:
            return 400, {"error": "Bad request"}
        if path == "/metadata/instance/compute/name":
            return (200, self.MACHINE) if query.get("format") == "text" else (400, "Bad request")
        if path == "/metadata/scheduledevents":
            return 200, {"DocumentIncarnation": len(self.events), "Events": self.events}
        return 404, "Not Found"

    def schedule(self, kind, not_before, machines=(MACHINE,)):
        self.events.append(
            {
                "EventId": secrets.token_hex(),
                "EventType": kind,
                "ResourceType": "VirtualMachine",
                "Resources": list(machines),
                "EventStatus": "Scheduled" if not_before else "Started",
                "NotBefore": not_before,
            }
        )
