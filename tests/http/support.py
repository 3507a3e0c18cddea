"""What the HTTP tests share, with requests that HTTP libraries won't make."""

import http.client
import json
import socket
from urllib.parse import urlsplit

from msgspec.structs import replace

from cnnreg.registry.manifest import Origin
from tests.support import encode, picture

PHOTO = encode(picture())
CLASSIFY = "/v1/models/tiny/classify"
SLOW = {"tta": "dense", "scales": "1000,1024"}


def form(*files):
    return [("image", (f"{place}.png", file)) for place, file in enumerate(files)]


def connect(server):
    address = urlsplit(server.url)
    return socket.create_connection((address.hostname, address.port), timeout=60)


def begin(server, length, path=CLASSIFY, headers=""):
    """A connection on which a request's headers have been sent."""
    connection = connect(server)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{headers}\r\n"
    connection.sendall(head.encode())
    return connection


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def register_child(registry, name, parent, **fields):
    """A version with its parent's graphs."""
    manifest = replace(parent.manifest, origin=Origin(kind="trained", parent=str(parent)), **fields)
    return registry.register(name, manifest, {file: registry.file(parent, file) for file in manifest.files})
