"""The console: its page in `static`, and the calls that only that page makes, which may change with it."""

from cnnreg.service.http.api import ClassifyQuery
from cnnreg.service.http.console import browsing, files, live, views
from cnnreg.service.http.endpoints import Endpoint

_API = "/console/api"
ENDPOINTS = (
    Endpoint("GET", f"{_API}/server", "Console", live.server),
    Endpoint("GET", f"{_API}/live", "Console", live.figures),
    Endpoint("GET", f"{_API}/models", "Console", browsing.models),
    Endpoint("GET", f"{_API}/models/{{name}}", "Console", browsing.model),
    Endpoint("GET", f"{_API}/versions/{{reference}}", "Console", browsing.version),
    Endpoint("POST", f"{_API}/versions/{{reference}}/views", "Console", views.views_of, query=ClassifyQuery),
    Endpoint("GET", "/", "Console", files.static_file, access="public"),
    Endpoint("GET", "/console/{file:path}", "Console", files.static_file, access="public"),
)
