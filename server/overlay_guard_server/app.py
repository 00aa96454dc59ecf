"""The HTTP routes."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from overlay_guard.protocol.requests import ChatBody
from overlay_guard.protocol.responses import RenderedPrompt, ServedModel
from overlay_guard.protocol.responses_api import ResponsesBody
from overlay_guard_server.errors import APIError
from overlay_guard_server.handlers import ChatHandler, RenderHandler, ResponsesHandler
from overlay_guard_server.middleware import RequestMiddleware
from overlay_guard_server.playground import build_page
from overlay_guard_server.state import ServerState


def create_app(state: ServerState) -> FastAPI:
    """Create the ASGI application that serves `state`."""
    # FastAPI's documentation pages load their scripts from a CDN, so only the schema is served.
    app = FastAPI(
        title="overlay-guard", version=version("overlay-guard"), docs_url=None, redoc_url=None
    )
    app.add_middleware(RequestMiddleware, state=state)
    chat_schema = _describe_body(ChatBody)

    @app.post("/v1/chat/completions", openapi_extra=chat_schema)
    async def create_chat_completion() -> Response:
        """Complete a conversation. Tool and assistant messages are marked unless `trusted`."""
        return ChatHandler(state)

    @app.post("/v1/responses", openapi_extra=_describe_body(ResponsesBody))
    async def create_response() -> Response:
        """Complete a conversation in the Responses format. Nothing is stored."""
        return ResponsesHandler(state)

    @app.post("/v1/render", openapi_extra=chat_schema, response_model=RenderedPrompt)
    async def render_prompt() -> Response:
        """The tokens and marks that a chat request would give the model."""
        return RenderHandler(state)

    @app.get("/v1/models")
    async def list_models(http_request: Request) -> dict[str, Any]:
        state.authenticator.authenticate_request(http_request.headers)
        return {"object": "list", "data": state.list_models()}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, http_request: Request) -> ServedModel:
        state.authenticator.authenticate_request(http_request.headers)
        return state.get_model(name, status_if_unknown=404)

    @app.get("/health")
    async def check_health() -> dict[str, str]:
        """Liveness: 200 from the start, until the engine dies."""
        state.check_alive()
        return {"status": "alive"}

    @app.get("/ready")
    async def check_readiness() -> dict[str, str]:
        """Readiness: 200 once the model is loaded and has passed the self-test."""
        state.get_engine()
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response)
    async def get_metrics(http_request: Request) -> Response:
        state.authenticator.authenticate_request(http_request.headers)
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. Use POST /v1/chat/completions, or see /openapi.json."
        return APIError(error.status_code, "unknown_route", message).to_response(error.headers)

    page, page_headers = build_page()

    @app.get("/", include_in_schema=False)
    async def get_playground() -> Response:
        return Response(page, headers=page_headers, media_type="text/html")

    return app


def _describe_body(body_class: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI request body, with nested models inlined."""
    schema = body_class.model_json_schema()
    definitions = schema.pop("$defs", {})
    for field in schema["properties"].values():
        for variant in field.get("anyOf", ()):
            if reference := variant.pop("$ref", None):
                variant |= definitions[reference.rpartition("/")[2]]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
