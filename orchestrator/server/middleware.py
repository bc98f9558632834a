"""The keys, a browser's origin and the limits on a body, which a request must pass before it reaches a route."""

import asyncio
import secrets
from collections.abc import Iterator
from typing import Any

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..graph.capabilities import REALTIME, TRANSCRIPTIONS, TRANSLATIONS, TTS_SOCKET
from . import caller
from .api_errors import ApiError, shutting_down
from .client_secrets import PREFIX, ClientSecrets
from .host import Host
from .model import VOICES
from .twilio.account import STREAM, VOICE

PUBLIC = ("/", "/health", "/ready", "/metrics", "/openapi.json")  # and the page's own files. None reads a body.

_UPLOADS = (TRANSCRIPTIONS, TRANSLATIONS)
_FORMS = tuple(("POST", path) for path in (*_UPLOADS, VOICES))
_KEY_PROTOCOL = "openai-insecure-api-key."  # a browser can put no header on a WebSocket


class ApiMiddleware:
    def __init__(
        self, app: ASGIApp, host: Host, key: str | None, admin_key: str | None, client_secrets: ClientSecrets
    ) -> None:
        self._client_secrets = client_secrets
        self._app, self._host, self._key, self._admin_key = app, host, key, admin_key
        self._upload_seconds = host.graph.serve.upload_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        if scope["type"] == "http" and (scope["path"] in PUBLIC or scope["path"].startswith("/page/")):
            caller.has_key.set(
                _has_key(request, self._key) or bool(self._admin_key and _has_key(request, self._admin_key))
            )
            return await self._app(scope, receive, send)
        caller.headers.set(request.headers)
        caller.secret_session.set(self._secret_session(request))
        if refusal := self._refusal(request):
            return await refusal.response()(scope, receive, send)
        has_replied = False

        async def noted(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            await send(message)

        try:
            await self._pass_on(request, receive, noted)
        except asyncio.CancelledError:  # by the server, whose time to drain ended while this waited, as for a load
            if has_replied:
                raise
            await shutting_down().response()(scope, receive, send)

    async def _pass_on(self, request: HTTPConnection, receive: Receive, send: Send) -> None:
        """Waits for the pipeline to start, and gives the request to its route, within the limits on a body."""
        while self._host.starting:
            await asyncio.sleep(0.05)
        scope, received, uploading = request.scope, 0, True

        async def counted() -> Message:
            nonlocal received, uploading
            try:
                async with asyncio.timeout(self._upload_seconds if uploading else None):
                    message = await receive()
            except TimeoutError:
                cause = f"no more of the body came for {self._upload_seconds:g} s, the graph's `serve.upload_seconds`"
                raise ApiError(cause, status=408, code="upload_stalled") from None
            uploading = message.get("more_body", False)
            received += len(message.get("body", b""))
            if too_large := self._too_large(request, received):  # a chunked body states no length
                raise too_large
            return message

        # uvicorn holds each message of a WebSocket to the same limit.
        await self._app(scope, counted if scope["type"] == "http" else receive, send)

    def _secret_session(self, request: HTTPConnection) -> dict[str, Any] | None:
        """Returns the session of a valid client secret, on the one route that takes such a key."""
        if (request.scope["type"], request.scope["path"]) != ("websocket", REALTIME):
            return None
        secret = _client_secret(request)
        return self._client_secrets.session_of(secret) if secret else None

    def _refusal(self, request: HTTPConnection) -> ApiError | None:
        is_admin = self._admin_key and request.scope["path"].startswith("/admin/")
        key, name = (self._admin_key, "admin") if is_admin else (self._key, "API")
        # Twilio's routes check a signature in place of the key.
        is_twilio = request.scope["path"] in (VOICE, STREAM) or request.scope["path"].startswith(f"{STREAM}/")
        if not (is_twilio or _has_key(request, key) or caller.secret_session.get() is not None):
            message = f"the {name} key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            if _client_secret(request):
                message = f"the client secret is wrong or has expired, or this route is not the socket {REALTIME}"
            return ApiError(message, status=401, code="invalid_api_key")
        if not self._allows_origin(request):
            message = "this page's origin is not the server's own, and is not in the graph's `serve.cors_origins`"
            return ApiError(message, status=403, code="origin_not_allowed")
        return self._too_large(request, int(request.headers.get("content-length", 0)))

    def _too_large(self, request: HTTPConnection, size: int) -> ApiError | None:
        serve = self._host.graph.serve
        # Any other form is read into memory.
        is_upload = request.scope["path"] in _UPLOADS and request.headers.get("content-type", "").startswith(
            "multipart/"
        )
        mib, key = serve.upload_limit if is_upload else (serve.body_mib, "body_mib")
        if size > mib << 20:
            return ApiError(f"the body is larger than {mib} MiB, the graph's `serve.{key}`", status=413)
        return None

    def _allows_origin(self, request: HTTPConnection) -> bool:
        """Checks the origin of sockets and forms, which any page may send. CORS already covers JSON."""
        headers, is_socket = request.headers, request.scope["type"] == "websocket"
        if (origin := headers.get("origin")) is None or not (
            is_socket or (request.scope.get("method"), request.scope["path"]) in _FORMS
        ):
            return True
        ours = [headers.get(name, "").lower() for name in ("host", "x-forwarded-host")]
        host = origin.lower().partition("://")[2]
        return bool(host and host in ours) or origin in self._host.graph.serve.cors_origins


def _has_key(request: HTTPConnection, key: str | None) -> bool:
    """True if the request has the key, or if no key is set."""
    return not key or any(secrets.compare_digest(given.strip().encode(), key.encode()) for given in _keys(request))


def _client_secret(request: HTTPConnection) -> str | None:
    return next((given.strip() for given in _keys(request) if given.strip().startswith(PREFIX)), None)


def _keys(request: HTTPConnection) -> Iterator[str]:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield bearer
    yield request.headers.get("x-api-key", "")
    yield from (protocol.removeprefix(_KEY_PROTOCOL) for protocol in request.scope.get("subprotocols", ()))
    if request.scope["path"] == TTS_SOCKET:  # as Cartesia's browser client sends it
        yield request.query_params.get("api_key", "")
