"""An HTTP server that speaks the protocol of text-generation-inference (TGI). See docs/server.md."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hf_paged.server.config import ServerConfig

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["create_app"]


def create_app(model: Any, tokenizer: Any, **settings: Any) -> "FastAPI":
    """The ASGI app for a model that you hold. One that is not patched yet is patched, with `frozen_weights=True`.

    `settings` are the limits of `hf-paged serve`, such as `api_key` or `max_total_tokens`.
    """
    _check_installed()
    from hf_paged.server.app import build_app

    return build_app(model, tokenizer, ServerConfig(**settings))


def _check_installed() -> None:
    needed = ("fastapi", "uvicorn", "prometheus_client", "llguidance", "jinja2")
    if missing := [name for name in needed if find_spec(name) is None]:
        raise ImportError(
            f"the server needs {', '.join(missing)}; in a clone of hf_paged, run: pip install '.[server]'"
        )
