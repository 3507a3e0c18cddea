"""Errors as HTTP responses."""

from http import HTTPStatus

import msgspec
from starlette.responses import Response

from cnnreg.errors import AccessError, CnnregError, UsageError

RETRY_SECONDS = 1

_BY_GRPC_STATUS = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "FAILED_PRECONDITION": HTTPStatus.CONFLICT,
    "RESOURCE_EXHAUSTED": HTTPStatus.TOO_MANY_REQUESTS,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "DEADLINE_EXCEEDED": HTTPStatus.GATEWAY_TIMEOUT,
}
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": str(RETRY_SECONDS)},
    HTTPStatus.SERVICE_UNAVAILABLE: {"retry-after": str(RETRY_SECONDS)},
}


class ForbiddenError(AccessError):
    """A request that another site's page has made."""

    http_status = HTTPStatus.FORBIDDEN


class TooLargeError(UsageError):
    http_status = HTTPStatus.CONTENT_TOO_LARGE


class StalledError(UsageError):
    """A body that stopped arriving."""

    http_status = HTTPStatus.REQUEST_TIMEOUT


class WrongMethodError(UsageError):
    http_status = HTTPStatus.METHOD_NOT_ALLOWED


class Failure(msgspec.Struct):
    """Why a call failed. `kind` names a class in `cnnreg.errors`."""

    error: str
    kind: str


def error_response(error: CnnregError) -> Response:
    usual = _BY_GRPC_STATUS.get(error.status, HTTPStatus.INTERNAL_SERVER_ERROR)
    status = getattr(error, "http_status", usual)
    body = msgspec.json.encode(Failure(str(error), error.kind))
    return Response(body, status, _HEADERS.get(status), "application/json")
