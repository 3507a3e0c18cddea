"""An upload whose connection ends early. SeaweedFS then stores an empty object."""

import os
import select
import socket
import socketserver
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from cnnreg.errors import UnavailableError
from cnnreg.registry import upkeep
from cnnreg.storage.bucket import _client
from tests.registry.support import add

pytestmark = pytest.mark.integration


@contextmanager
def cutting_proxy(endpoint, length):
    """Hangs up on the server between the headers and the body of an upload of this length."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((endpoint.hostname, endpoint.port)) as server:
                data = b""
                while f"content-length: {length}".encode() not in data.lower():
                    source = select.select([self.request, server], [], [])[0][0]
                    if not (data := source.recv(2**16)):
                        return
                    (self.request if source is server else server).sendall(data)
                server.shutdown(socket.SHUT_WR)
                while server.recv(2**16):  # until it has dealt with the request
                    pass

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()


@pytest.mark.parametrize("location", ["postgres-s3"], indirect=True)
def test_a_cut_upload_spares_the_copy_that_is_stored(registry, monkeypatch):
    content = os.urandom(100_000)
    add(registry, content=content)
    with (
        cutting_proxy(urlsplit(os.environ["AWS_ENDPOINT_URL"]), len(content)) as url,
        monkeypatch.context() as patch,
    ):
        patch.setenv("AWS_ENDPOINT_URL_S3", url)
        _client.cache_clear()
        with pytest.raises(UnavailableError):
            add(registry, content=content)
    _client.cache_clear()
    assert upkeep.verify(registry).problems == []
