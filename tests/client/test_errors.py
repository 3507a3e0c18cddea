"""Which error the clients raise for a failed call, against a server that fails as it is told to."""

import asyncio
import time

import grpc
import pytest

from cnnreg import AsyncClient, Client
from cnnreg.client import connection
from cnnreg.converters.runtime import GraphError
from cnnreg.errors import CnnregError, InputError, NotFoundError, UnavailableError, UsageError
from cnnreg.protos import classifier_pb2_grpc
from cnnreg.service.inference.scores import NotFiniteError
from tests.serving import serving


class Failing(classifier_pb2_grpc.ClassifierServicer):
    status, kind, first = "INTERNAL", None, ()  # the statuses in `first` come before `status`
    delay = 0  # of the first of those

    def ScoreMap(self, request, context):
        time.sleep(self.delay if self.first else 0)
        kind = [("x-cnnreg-error", self.kind)] if self.kind else []
        context.set_trailing_metadata([("x-request-id", "1"), *kind])
        context.abort(grpc.StatusCode[self.first.pop() if self.first else self.status], "the cause")


@pytest.fixture
def failing():
    with serving(Failing(), threads=1) as failing:
        yield failing


def blocking(address, **options):
    with Client(address, **options) as client:
        client.score_map("model", b"image")


def asynchronous(address, **options):
    async def call():
        async with AsyncClient(address, **options) as client:
            await client.score_map("model", b"image")

    asyncio.run(call())


@pytest.mark.parametrize("call", [blocking, asynchronous])
@pytest.mark.parametrize(
    ("status", "kind", "expected"),
    [
        ("INVALID_ARGUMENT", "InputError", InputError),
        ("INVALID_ARGUMENT", "UsageError", UsageError),
        ("INVALID_ARGUMENT", None, UsageError),  # from an older server
        ("NOT_FOUND", "NewError", NotFoundError),  # from a newer one
        ("NOT_FOUND", "InputError", NotFoundError),
        ("UNIMPLEMENTED", None, CnnregError),
        (NotFiniteError.status, "CnnregError", CnnregError),  # and not that subclass, which is loaded
    ],
)
def test_a_client_raises_the_kind_that_the_server_names_within_its_status(
    failing, call, status, kind, expected
):
    failing.status, failing.kind = status, kind
    with pytest.raises(CnnregError, match="the cause") as caught:
        call(failing.address)
    assert type(caught.value) is expected


@pytest.mark.parametrize("call", [blocking, asynchronous])
@pytest.mark.parametrize(
    ("kind", "expected"), [("UnavailableError", NotFoundError), (None, UnavailableError)]
)
def test_a_server_that_says_it_is_restarting_gets_the_clients_full_patience(
    failing, call, kind, expected, monkeypatch
):
    monkeypatch.setattr(connection, "FIRST_CONTACT_SECONDS", 0)
    failing.first, failing.status, failing.kind = ["UNAVAILABLE"], "NOT_FOUND", kind
    with pytest.raises(expected):
        call(failing.address)


def test_an_internal_subclass_has_the_kind_that_clients_know():
    assert [GraphError().kind, UsageError().kind] == ["InputError", "UsageError"]


@pytest.mark.parametrize("call", [blocking, asynchronous])
def test_a_call_that_fails_after_a_long_wait_is_still_repeated(failing, call):
    failing.first, failing.delay, failing.kind = ["UNAVAILABLE"], 0.4, "UnavailableError"
    failing.status = "NOT_FOUND"
    with pytest.raises(NotFoundError):
        call(failing.address, patience=0.3)
