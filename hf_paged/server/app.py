"""Putting the app together."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from hf_paged.server.channel import Exchange
from hf_paged.server.config import ServerConfig
from hf_paged.server.errors import ApiError
from hf_paged.server.guards import check_key, read_json
from hf_paged.server.openapi import describe
from hf_paged.server.routes.openai_replies import package_version
from hf_paged.server.routes.posts import POSTS, Post
from hf_paged.server.routes.status import status_routes
from hf_paged.server.service import Service
from hf_paged.server.ui.routes import ui_routes

# A 413 closes the connection, because nothing else stops the server from reading the rest of a large body.
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 413: {"connection": "close"}}


def build_app(model: Any, tokenizer: Any, config: ServerConfig) -> FastAPI:
    service = Service(model, tokenizer, config)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.grammars.close()

    app = FastAPI(
        title="hf-paged",
        version=package_version(),
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
        lifespan=lifespan,
        exception_handlers={ApiError: _error_reply, HTTPException: _routing_error_reply},
    )
    for path, post in POSTS.items():
        app.post(path, name=post.answer.__name__, description=post.answer.__doc__)(_endpoint(service, post))
    app.include_router(status_routes(service))
    app.include_router(ui_routes(service))
    app.add_middleware(
        CORSMiddleware,
        allow_origins=config.cors_allow_origin,
        allow_methods=["GET", "POST"],
        allow_headers=["content-type", "authorization"],
    )
    app.openapi = cache(partial(describe, app, config.api_key is not None))  # type: ignore[method-assign]
    return app


def _endpoint(service: Service, post: Post) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        check_key(request, service.config.api_key)
        payload = await read_json(request, service.config.payload_limit, service.readers)
        return Exchange(partial(post.answer, service, payload))

    return endpoint


async def _error_reply(_: Request, error: ApiError) -> Response:
    return JSONResponse(error.body(), error.status, _ERROR_HEADERS.get(error.status))


async def _routing_error_reply(_: Request, error: HTTPException) -> Response:
    """FastAPI's own `{"detail": ...}` makes TGI's client raise a `KeyError`."""
    body = ApiError(error.status_code, "route", f"{error.detail}; /docs lists the routes").body()
    return JSONResponse(body, error.status_code, error.headers)
