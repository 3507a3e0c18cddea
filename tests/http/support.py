"""Requests that HTTP libraries won't make."""

import http.client
import json
import socket
from urllib.parse import urlsplit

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
