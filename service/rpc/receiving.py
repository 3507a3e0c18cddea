"""Reads requests for every service, and bounds the memory that they take, even while they arrive.

gRPC tells a request's size only once it is whole, and its own memory quota has no Python interface.
So this measures the process, and past the limit it refuses the requests that began last.
"""

import asyncio
import gc
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from cnnreg.errors import CnnregError, OverloadedError, UnavailableError, UsageError
from cnnreg.limits import MAX_REQUEST_BYTES
from cnnreg.service.requests.admission import FULL
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.rpc.activity import UNARY_METHODS
from cnnreg.service.rpc.calls import Context, Reported
from cnnreg.service.rpc.memory import private_bytes, trim_heap

# Of 1 GiB. The rest is for what arrives between two measurements, and for the copies that parsing makes.
MAX_BYTES = 400 * 2**20
MEASURE_SECONDS = 0.02  # in which loopback brings some tens of MiB
_SMALL_BYTES = 2**18  # a request that isn't worth a measurement of its own
_FULL = FULL.format("too many bytes are arriving")


class Receiver:
    """Stands in for the server when services are added, and wraps their handlers."""

    def __init__(self, server: grpc.aio.Server, gateway: Gateway) -> None:
        self.begun = self.unanswered = 0  # calls; and unary calls that are under way
        self.closing = False  # streams then take no more requests
        self._server, self._gateway, self._baseline = server, gateway, private_bytes()
        self._arriving: dict[object, tuple[Context, str]] = {}  # oldest first
        self._last_large = 0.0
        self._watcher: asyncio.Task[None] | None = None

    def add_generic_rpc_handlers(self, _handlers: object) -> None:
        """Generated code adds each service both ways, and only the other shows its methods."""

    def add_registered_method_handlers(self, service: str, handlers: Mapping[str, Any]) -> None:
        wrapped = {method: self._wrap(method, handler) for method, handler in handlers.items()}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, wrapped)])

    def _wrap(self, method: str, handler: Any) -> Any:
        """Make a handler take a stream, which is the same on the wire. gRPC then leaves the reading to us."""
        parse, serialize = handler.request_deserializer, handler.response_serializer

        async def unary(_: object, context: Context) -> Any:
            self.begun, self.unanswered = self.begun + 1, self.unanswered + 1
            try:
                return await handler.unary_unary(await self._only_request(context, method, parse), context)
            finally:
                self.unanswered -= 1

        async def watch(_: object, context: Context) -> None:
            await handler.unary_stream(await self._only_request(context, method, parse), context)

        async def requests(context: Context) -> AsyncIterator[Any]:
            while (request := await self._read(context, method, parse)) is not None:
                if self.closing:
                    raise UnavailableError("the server is stopping; try again")
                yield request
                del request  # or an idle stream would keep it

        async def stream(_: object, context: Context) -> AsyncIterator[Any]:
            self.begun += 1
            async with aclosing(handler.stream_stream(requests(context), context)) as responses:
                async for response in responses:
                    yield response

        if handler.unary_unary:
            return grpc.stream_unary_rpc_method_handler(unary, None, serialize)
        return grpc.stream_stream_rpc_method_handler(
            watch if handler.unary_stream else stream, None, serialize
        )

    async def _only_request(self, context: Context, method: str, parse: Any) -> Any:
        try:
            if method in UNARY_METHODS:
                self._gateway.check_room(context.time_remaining())
            request = await self._read(context, method, parse)
        except CnnregError:
            async with Reported(context, method):
                raise
        if request is None:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
        return request

    async def _read(self, context: Context, method: str, parse: Any) -> Any:
        """The next request, or None after the last."""
        self._arriving[key := object()] = context, method
        if len(self._arriving) > 1 and not self._watcher:
            self._watcher = asyncio.create_task(self._watch())
        try:
            data = await context.read()
        except grpc.aio.AbortError:
            data = None
        finally:
            refused = self._arriving.pop(key, None) is None
        if refused:
            raise asyncio.CancelledError  # the watcher has sent its status
        if not isinstance(data, bytes):
            return None
        if len(data) > _SMALL_BYTES and not self._takes_large_request():
            del data  # the traceback would keep it
            raise OverloadedError(_FULL)
        try:
            return parse(data)
        except DecodeError as error:
            raise UsageError(f"the request is not a message of {method}") from error

    def _takes_large_request(self) -> bool:
        """Whether there is room. With little queued, one a second is taken anyway, so that none starves."""
        due = self._gateway.bytes < MAX_REQUEST_BYTES // 2 and time.monotonic() > self._last_large + 1
        if taken := due or not self._full():
            # A stream's request is queued only in the loop's next turn, which may be seconds away.
            self._last_large = math.inf
            asyncio.get_running_loop().call_soon(self._note_large_request)
        return taken

    def _note_large_request(self) -> None:
        self._last_large = time.monotonic()

    def _full(self) -> bool:
        def over() -> bool:  # queued images have a copy in shared memory too
            return private_bytes() - self._baseline + self._gateway.bytes > MAX_BYTES

        if not over():
            return False
        gc.collect()  # a failed call's request is held in a cycle, by its traceback
        trim_heap()
        return over()

    async def _watch(self) -> None:
        """While memory is short, refuse the later half of the requests that are slow to arrive."""
        try:
            while earlier := list(self._arriving):
                await asyncio.sleep(MEASURE_SECONDS)
                slow = [key for key in earlier if key in self._arriving]
                if len(slow) > 1 and self._full():
                    refused = [self._arriving.pop(key) for key in slow[len(slow) // 2 :]]
                    await asyncio.gather(*(_refuse(*each) for each in refused))
        finally:
            self._watcher = None


async def _refuse(context: Context, method: str) -> None:
    with suppress(grpc.aio.BaseError):  # aborting always raises
        async with Reported(context, method):
            raise OverloadedError(_FULL)
