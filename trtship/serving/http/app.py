"""The FastAPI application and its routes.

A route's `name` is the value of the `route` label in the metrics, so changing one breaks users' dashboards.
"""

import base64
import hashlib
import re
from dataclasses import asdict
from enum import Enum
from importlib import resources

from fastapi import FastAPI
from fastapi_swagger import patch_fastapi
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

import trtship
from trtship.serving.http import openapi
from trtship.serving.http.errors import HttpError
from trtship.serving.http.inference import InferenceHandler
from trtship.serving.http.middleware import RequestMiddleware
from trtship.serving.settings import ListenConfig
from trtship.serving.tensors import IMAGE_INPUT

ResponseJson = dict[str, object]

_V2_TAGS: list[str | Enum] = ["Open Inference Protocol"]


def create_app(handler: InferenceHandler, listen_config: ListenConfig) -> FastAPI:
    manager = handler.manager
    app = FastAPI(
        title="trtship",
        version=trtship.__version__,
        docs_url=None,  # FastAPI's built-in pages load scripts from a CDN; `patch_fastapi` serves local copies
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={HTTPException: _handle_routing_error},
    )
    app.add_middleware(RequestMiddleware, listen_config, handler.metrics)
    app.post("/predict", name="predict", openapi_extra=openapi.describe_predict_route())(handler.handle_predict)

    @app.get("/v2/health/live", name="live", tags=_V2_TAGS)
    @app.get("/health", name="live")
    async def get_liveness() -> ResponseJson:
        """Liveness probe. It requires no token."""
        return {"live": True}

    @app.get("/v2/health/ready", name="ready", tags=_V2_TAGS)
    @app.get("/ready", name="ready")
    async def get_readiness() -> ResponseJson:
        """Readiness probe: 503 until the model's warm-up has finished. It requires no token."""
        if not manager.is_ready:
            raise HttpError(503, "warming_up", "The model is warming up. Requests succeed, with higher latency.")
        return {"live": True, "ready": True}

    @app.get("/model", name="model")
    async def get_model_info() -> ResponseJson:
        """The active model. `rejected` is the reason that the bundle on disk was not loaded, or null."""
        active = manager.active
        return {
            "name": handler.model_name,
            **active.get_info(),
            "rejected": manager.rejection_reason,
            "options": asdict(active.model.options),
            "labels": active.model.description.labels,
        }

    @app.get("/metrics", name="metrics", response_class=Response)
    async def get_metrics() -> Response:
        """Metrics in the Prometheus text format."""
        return Response(generate_latest(handler.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v2", name="server_metadata", tags=_V2_TAGS)
    async def get_server_metadata() -> ResponseJson:
        return {"name": "trtship", "version": trtship.__version__, "extensions": ["binary_tensor_data", "parameters"]}

    async def get_model_metadata(request: Request) -> ResponseJson:
        served = handler.resolve_model(request)
        return {
            "name": handler.model_name,
            "versions": [served.version],
            "platform": "trtship",
            "inputs": [IMAGE_INPUT.to_dict()],
            "outputs": [output.to_dict() for output in served.outputs],
        }

    async def get_model_readiness(request: Request) -> ResponseJson:
        handler.resolve_model(request)
        await get_readiness()
        return {"name": handler.model_name, "ready": True}

    for path in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        app.get(path, name="model_metadata", tags=_V2_TAGS)(get_model_metadata)
        app.get(f"{path}/ready", name="model_ready", tags=_V2_TAGS)(get_model_readiness)
        app.post(f"{path}/infer", name="infer", tags=_V2_TAGS, openapi_extra=openapi.describe_infer_route())(
            handler.handle_infer
        )

    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    policy = _build_content_security_policy(page)

    @app.get("/", name="home", include_in_schema=False)
    async def get_home_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    patch_fastapi(app, redirect_from_root_to_docs=False, swagger_ui_parameters={"validatorUrl": None})
    openapi.complete_document(app.openapi(), requires_token=listen_config.token is not None)
    return app


async def _handle_routing_error(request: Request, error: HTTPException) -> Response:
    message = f"No route matches {request.method} at this path. POST an image to /predict, or see /docs."
    raise HttpError(error.status_code, "not_found", message, dict(error.headers or {}))


def _build_content_security_policy(page: str) -> str:
    """The policy allows only the inline script of `page`, identified by its hash, and only same-origin requests."""
    (script,) = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    sources = f"script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src blob: data:; connect-src 'self'"
    return f"default-src 'none'; {sources}; frame-ancestors 'none'"
