"""The page's files, which are open to all, and its data, which needs the key."""

import asyncio
import re
from pathlib import Path
from typing import Any

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from hf_paged.engine.pool_map import PoolMap
from hf_paged.server.errors import invalid
from hf_paged.server.guards import check_key
from hf_paged.server.service import Service

# The page polls, since an open stream would hold up a shutdown. The engine is watched for this long after a poll.
WATCH_SECONDS = 5.0
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILE_HEADERS = {
    # Trusted Types make the browser refuse to parse any string as markup, whatever the scripts do with a model's text.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def ui_routes(service: Service) -> APIRouter:
    router, model, config = APIRouter(prefix="/ui", include_in_schema=False), service.model, service.config
    files = {file.name: file for file in Path(__file__).parent.iterdir() if file.suffix in _MEDIA_TYPES}
    pool_map = PoolMap(model.engine.client)
    prefix_caching = model.engine.snapshot().limits.prefix_caching
    timer: asyncio.TimerHandle | None = None

    def file_reply(name: str) -> Response:
        return Response(files[name].read_bytes(), headers=_FILE_HEADERS, media_type=_MEDIA_TYPES[files[name].suffix])

    @router.get("")
    async def page() -> Response:
        return file_reply("index.html")

    @router.get("/settings")
    async def settings(request: Request) -> Response:
        check_key(request, config.api_key)
        return _data_reply(
            {
                "model_id": model.name,
                "has_chat_template": bool(service.vocabulary.tokenizer.chat_template),
                "max_input_tokens": model.max_input_tokens,
                "max_total_tokens": model.max_total_tokens,
                "max_num_beams": config.max_num_beams,
                "prefix_caching": prefix_caching,
            }
        )

    @router.get("/pool")
    async def pool(request: Request) -> Response:
        nonlocal timer
        check_key(request, config.api_key)
        first_block = request.query_params.get("first_block", "0")
        if not re.fullmatch(r"[0-9]{1,10}", first_block):
            raise invalid("`first_block` must be a block's id, such as 0")
        if timer:
            timer.cancel()
        timer = asyncio.get_running_loop().call_later(WATCH_SECONDS, pool_map.unwatch)
        pool_map.watch()
        return _data_reply(pool_map.read(int(first_block)))

    @router.get("/{name}")
    async def file(name: str) -> Response:
        if name not in files or name == "index.html":  # Its links are relative to `/ui`.
            raise HTTPException(404)
        return file_reply(name)

    return router


def _data_reply(data: Any) -> Response:
    return Response(msgspec.json.encode(data), headers={"cache-control": "no-store"}, media_type="application/json")
