"""What a POST must pass before its body is looked at."""

import asyncio
from hashlib import sha256
from hmac import compare_digest

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from hf_paged.server.errors import ApiError, invalid, shutting_down
from hf_paged.server.routes.bodies import Payload
from hf_paged.server.workers import Workers


def check_key(request: Request, api_key: str | None) -> None:
    if api_key is None:  # Clients send their Hub token unasked, so an open server ignores the header.
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Comparing digests, which all have one length, keeps the time taken from revealing the key's length.
    is_right = compare_digest(sha256(given.encode("latin-1")).digest(), sha256(api_key.encode()).digest())
    if not (is_right and scheme.lower() == "bearer"):
        raise ApiError(401, "unauthorized", "The API key is missing or wrong; send `Authorization: Bearer KEY`")


async def read_json(request: Request, limit: int, readers: Workers) -> Payload:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    too_large = ApiError(413, "validation", f"The body is over {limit} bytes (the server's --payload-limit)")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise ApiError(415, "validation", "The body must be JSON; send `Content-Type: application/json`")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        # Unlike the standard library's parser, this one refuses lone surrogates and deep nesting.
        return Payload(from_json(body, cache_strings=False), len(body), readers)
    except asyncio.CancelledError:
        raise shutting_down() from None
    except ClientDisconnect:
        raise invalid("the body was cut short") from None
    except ValueError as error:
        raise invalid(f"the body is not valid JSON: {error}") from None
