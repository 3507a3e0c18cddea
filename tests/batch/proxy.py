"""A relay in front of a loopback S3 server that can delay or spoil its requests."""

import asyncio
import threading
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit


def _refusal(status, code):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()


_ANSWERS = {
    "busy": _refusal(503, "ServiceUnavailable"),
    "expired": _refusal(400, "ExpiredToken"),
    "cut": b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 1000\r\n\r\nonly this much',
}


class Proxy:
    """`fault(request line)` may name one of the answers above. `seen` counts the request lines of reads."""

    def __init__(self, endpoint, delay=0.0):
        self.fault, self.seen = lambda request: None, Counter()
        self._port, self._delay, self._listening = urlsplit(endpoint).port, delay, threading.Event()

    def __enter__(self):
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()])
        self._thread.start()
        self._listening.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    async def _serve(self):
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.endpoint = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._listening.set()
        await self._closing.wait()
        server.close()

    async def _connect(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                self._relay(from_client, to_server, refuse=to_client), self._relay(from_server, to_client)
            )

    async def _relay(self, reader, writer, refuse=None):
        try:
            while chunk := await reader.read(2**18):
                if refuse and chunk.startswith((b"GET /", b"HEAD /")):
                    request = chunk.partition(b"\r\n")[0]
                    self.seen[request] += 1
                    await asyncio.sleep(self._delay)
                    if fault := self.fault(request):
                        refuse.write(_ANSWERS[fault])
                        return
                writer.write(chunk)
                await writer.drain()
        except ConnectionError:
            pass
        finally:
            writer.close()
