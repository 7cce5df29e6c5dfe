import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from laneway.core.fetch import fetch


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("location", "/")
        self.end_headers()
        self.wfile.write(self.path.encode())


@pytest.fixture
def url():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_proxy_in_the_environment_is_not_used(url, monkeypatch):
    monkeypatch.setenv("http_proxy", url)  # A proxy is asked for the whole URL.
    monkeypatch.setenv("no_proxy", "")
    assert fetch(f"{url}/metrics", 5).text() == "/metrics"


def test_a_redirect_is_followed_unless_a_key_would_go_with_it(url):
    assert fetch(f"{url}/moved", 5).text() == "/"
    with pytest.raises(OSError, match="status 302"):
        fetch(f"{url}/moved", 5, key="k").text()


def test_a_long_reply_is_cut_short(url):
    assert fetch(f"{url}/metrics", 5, max_bytes=4) == (200, b"/met")
