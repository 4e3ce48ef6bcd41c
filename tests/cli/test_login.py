"""Checks that a login which the command renews stays usable for kubectl."""

import base64
import http.server
import json
import threading

import pytest
import yaml
from kubernetes.config.kube_config import KubeConfigMerger

from laststep_cli.cluster.connection import Connection


def id_token(expiry):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expiry}).encode()).decode()
    return f"head.{claims.rstrip('=')}.signature"


class Issuer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(token_endpoint=f"http://127.0.0.1:{self.server.server_port}/token")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(access_token="unused", id_token=id_token(2**33), refresh_token="second")

    def answer(self, **fields):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode())


def refuse(*_):
    raise PermissionError("it is read-only")


@pytest.mark.parametrize("writable", [True, False])
def test_a_renewed_oidc_login_is_saved_for_kubectl(tmp_path, monkeypatch, capsys, writable):
    if not writable:  # File modes would not stop root.
        monkeypatch.setattr(KubeConfigMerger, "save_config", refuse)
    monkeypatch.setenv("OAUTHLIB_INSECURE_TRANSPORT", "1")
    with http.server.HTTPServer(("127.0.0.1", 0), Issuer) as issuer:
        url = f"http://127.0.0.1:{issuer.server_port}"
        login = {"idp-issuer-url": url, "client-id": "us", "client-secret": "hush"}
        login |= {"id-token": id_token(1), "refresh-token": "first"}
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": url}}],
            "users": [{"name": "u", "user": {"auth-provider": {"name": "oidc", "config": login}}}],
        }
        (path := tmp_path / "config").write_text(yaml.safe_dump(config))
        threading.Thread(target=issuer.serve_forever, args=(0.02,)).start()
        try:
            Connection(str(path), None, None)
        finally:
            issuer.shutdown()

    if writable:
        login |= {"id-token": id_token(2**33), "refresh-token": "second"}
    assert ("cannot save the renewed login" in capsys.readouterr().err) != writable
    assert yaml.safe_load(path.read_text()) == config
