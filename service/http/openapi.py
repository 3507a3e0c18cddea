"""The OpenAPI description, made from the endpoints and their types."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec
from starlette.routing import compile_path

from cnnreg.service.http.endpoints import Endpoint
from cnnreg.service.http.errors import Failure
from cnnreg.service.http.uploads import Images

Schema = dict[str, Any]

_PATH_PARAMETERS = {
    "reference": "NAME, NAME:NUMBER or NAME@ALIAS. Join several with + for an ensemble.",
    "name": "A model's name, or any reference.",
    "version": "A version's number, or an alias.",
}
_NUMBERS = {"type": "array", "items": {"type": "number"}}
_FILE = {"type": "string", "format": "binary"}
_IMAGES = {
    "application/octet-stream": {"schema": _FILE},
    "multipart/form-data": {
        "schema": {
            "type": "object",
            "properties": {"image": {"type": "array", "items": _FILE, "minItems": 1}},
            "required": ["image"],
        }
    },
}


def describe(endpoints: Sequence[Endpoint]) -> Schema:
    named = [kind for each in endpoints for kind in (each.answer, each.body) if kind not in (None, Images)]
    kinds = list(dict.fromkeys([Failure, *named]))
    references, components = msgspec.json.schema_components(
        kinds, schema_hook=lambda _array: _NUMBERS, ref_template="#/components/schemas/{name}"
    )
    contents = {
        kind: {"application/json": {"schema": schema}} for kind, schema in zip(kinds, references, strict=True)
    }
    paths: dict[str, Schema] = {}
    for endpoint in endpoints:
        _, path, parameters = compile_path(endpoint.path)
        operation = _operation(endpoint, list(parameters), {**contents, Images: _IMAGES})
        paths.setdefault(path, {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "cnnreg", "version": version("cnnreg")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint, path_parameters: list[str], contents: dict[Any, Schema]) -> Schema:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        | {"description": _PATH_PARAMETERS[name]}
        for name in path_parameters
    ]
    for field in msgspec.structs.fields(endpoint.query) if endpoint.query else ():
        schema = msgspec.json.schema(field.type)
        schema = schema.get("anyOf", [schema])[0]  # leaving it out is how a query says null
        default = {"default": field.default} if field.default else {}
        parameters.append({"name": field.name, "in": "query", "schema": schema | default})
    answer = {"content": contents[endpoint.answer]} if endpoint.answer else {}
    operation: Schema = {
        "operationId": f"{endpoint.handler.__name__}{'_by_version' * ('version' in path_parameters)}",
        "description": inspect.getdoc(endpoint.handler),
        "parameters": parameters,
        "responses": {
            "200": {"description": "Success", **answer},
            "default": {"description": "A failure. Retry after 429 or 503.", "content": contents[Failure]},
        },
        "security": [{}, {"token": []}] if endpoint.access == "credentials" else [],
    }
    if endpoint.body:
        operation["requestBody"] = {"required": True, "content": contents[endpoint.body]}
    return operation
