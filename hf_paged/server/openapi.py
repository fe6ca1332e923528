"""The OpenAPI schema. FastAPI cannot derive it, since the routes read and check their bodies themselves."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from hf_paged.server.routes.posts import POSTS

_REFERENCE = "#/components/schemas/{model}"
_ERROR_SCHEMA = {
    "type": "object",
    "properties": {"error": {"type": "string"}, "error_type": {"type": "string"}},
    "required": ["error", "error_type"],
}
_ERRORS = {
    "401": "The API key is missing or wrong",
    "404": "No such model or adapter is served",
    "413": "The body is too large",
    "415": "The body is not declared as JSON",
    "422": "The request is not valid",
    "424": "The engine failed",
    "429": "The server is full",
    "503": "The server shut down first",
}


def describe(app: FastAPI, has_key: bool) -> dict[str, Any]:
    schema = get_openapi(title=app.title, version=app.version, routes=app.routes)
    bodies = dict.fromkeys(body for post in POSTS.values() for body in post.bodies)
    _, definitions = models_json_schema([(body, "validation") for body in bodies], ref_template=_REFERENCE)
    schema["components"] = {"schemas": definitions["$defs"] | {"Error": _ERROR_SCHEMA}}
    if has_key:
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, post in POSTS.items():
        operation = schema["paths"][path]["post"]
        operation["requestBody"] = {"required": True, **_json_content(*[body.__name__ for body in post.bodies])}
        operation["responses"]["200"]["content"] = {"application/json": {}, "text/event-stream": {}}
        for status, meaning in _ERRORS.items():
            operation["responses"][status] = {"description": meaning, **_json_content("Error")}
        if has_key:
            operation["security"] = [{"key": []}]
    lookup = schema["paths"]["/v1/models/{name}"]["get"]["responses"]
    del lookup["422"]  # FastAPI's own, which cannot happen.
    lookup["404"] = {"description": _ERRORS["404"], **_json_content("Error")}
    return schema


def _json_content(*names: str) -> dict[str, Any]:
    references = [{"$ref": _REFERENCE.format(model=name)} for name in names]
    return {"content": {"application/json": {"schema": {"anyOf": references} if names[1:] else references[0]}}}
