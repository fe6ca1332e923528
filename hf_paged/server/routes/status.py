"""The GET routes, none of which waits for anything."""

from typing import Any

from fastapi import APIRouter, Response

from hf_paged.server.errors import ApiError
from hf_paged.server.routes.openai_replies import package_version
from hf_paged.server.service import Service

_REPORTED_SETTINGS = (
    "max_concurrent_requests",
    "max_best_of",
    "max_stop_sequences",
    "validation_workers",
    "max_client_batch_size",
)


def status_routes(service: Service) -> APIRouter:
    router, model = APIRouter(), service.model

    @router.head("/health", include_in_schema=False)
    @router.get("/", operation_id="root_health")
    @router.get("/ping", operation_id="ping")
    @router.get("/health", operation_id="health")
    async def health() -> Response:
        """200 while the engine and all its ranks live, and 503 after that."""
        if not model.engine.is_healthy:
            raise ApiError(503, "healthcheck", "unhealthy")
        return Response()

    @router.get("/info")
    async def info() -> dict[str, Any]:
        """The model and the limits."""
        return {
            "model_id": model.name,
            "model_sha": service.config.model_sha,
            "model_pipeline_tag": "text-generation",
            "max_input_tokens": model.max_input_tokens,
            "max_total_tokens": model.max_total_tokens,
            **{name: getattr(service.config, name) for name in _REPORTED_SETTINGS},
            "router": "hf-paged",
            "version": package_version(),
            "sha": None,
            "docker_label": None,
        }

    def described(name: str) -> dict[str, Any]:
        parent = {} if name == model.name else {"parent": model.name}
        return {"id": name, "object": "model", "created": 0, "owned_by": model.name, **parent}

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The model and its adapters, as OpenAI lists them."""
        return {"object": "list", "data": [described(name) for name in (model.name, *model.adapters.names)]}

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        """The model or one of its adapters."""
        if name not in (model.name, *model.adapters.names):
            raise model.adapters.unknown(name)
        return described(name)

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(service.metrics.render(), media_type="text/plain; version=0.0.4")

    return router
