"""The middleware for all routes: origin validation, error responses and request counts."""

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from overlay_guard_server.state import ServerState

_CLIENT_DISCONNECTED = 499


class RequestMiddleware:
    """Wraps `app`, so that every failure has OpenAI's error format and every request is counted."""

    def __init__(self, app: ASGIApp, state: ServerState) -> None:
        self._app, self._state = app, state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status: int | None = None

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._state.authenticator.validate_origin(Headers(scope=scope))
            await self._app(scope, receive, send_and_record_status)
        except ClientDisconnect:
            status = _CLIENT_DISCONNECTED
        except Exception as error:
            api_error = self._state.convert_error(error)
            if status is None:  # Otherwise the handler has ended its stream with an error event.
                await api_error.to_response()(scope, receive, send)
            status = api_error.status
        route = getattr(scope.get("route"), "path", "other")
        self._state.metrics.requests.labels(route, status).inc()
