"""Puts the endpoints together as one ASGI application."""

import asyncio
from functools import cache

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cnnreg.errors import NotFoundError
from cnnreg.service.http import api, console, open_inference, openapi
from cnnreg.service.http.bodies import BodyReader
from cnnreg.service.http.endpoints import Call, Context, Endpoint, EndpointApp
from cnnreg.service.http.errors import WrongMethodError, error_response
from cnnreg.service.http.sites import SiteGuard
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.requests.reporting import REQUEST_ID
from cnnreg.service.rpc.control import SupervisorLine
from cnnreg.service.rpc.settings import HttpSettings, Settings

DESCRIBED = (*api.ENDPOINTS, *open_inference.ENDPOINTS)


def make_app(
    http: HttpSettings, settings: Settings, gateway: Gateway, linked: asyncio.Event, line: SupervisorLine
) -> Starlette:
    has_credentials = bool(settings.security.token or settings.security.certificate)
    sites = SiteGuard(http, has_credentials=has_credentials)
    context = Context(settings, gateway, linked, line.activity, sites, BodyReader(gateway))
    description = Endpoint("GET", "/openapi.json", "OpenApi", _openapi, access="public")
    endpoints = (*DESCRIBED, description, *console.ENDPOINTS)
    cors = Middleware(
        CORSMiddleware,
        allow_origins=http.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["retry-after", "inference-header-content-length", REQUEST_ID],
    )
    app = Starlette(
        routes=[Route(each.path, EndpointApp(each, context), methods=[each.method]) for each in endpoints],
        middleware=[cors] if http.origins else [],
        exception_handlers={HTTPException: _no_endpoint},
    )
    app.router.redirect_slashes = False
    return app


async def _openapi(_: Call) -> openapi.Schema:
    return _description()


@cache
def _description() -> openapi.Schema:
    return openapi.describe(DESCRIBED)


async def _no_endpoint(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if not error.headers:
        return error_response(NotFoundError("this server has no such call; /openapi.json lists them"))
    allowed = error.headers["Allow"]
    response = error_response(WrongMethodError(f"this call takes {allowed}, not {request.method}"))
    response.headers["allow"] = allowed
    return response
