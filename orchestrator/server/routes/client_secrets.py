"""POST /v1/realtime/client_secrets."""

import time
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from ...graph.capabilities import REALTIME
from ..bodies import BodyRoute
from ..caller import new_id
from ..host import HostParam, Suits
from ..realtime import options
from ..schemas import Body

router = APIRouter(route_class=BodyRoute)


class Expiry(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=600, ge=10, le=7200)


class SecretBody(Body):
    expires_after: Expiry = Expiry()
    session: dict[str, Any] = {}


_DEFAULTS = SecretBody()


def suits_session(type: object) -> Suits:
    """Returns the test of whether a graph suits a Realtime session of that type."""
    if type == "transcription":
        return lambda model: model.transcript is not None
    return lambda model: (model.answers, model.takes_calls, bool(model.audio))


@router.post(f"{REALTIME}/client_secrets")
async def create_client_secret(host: HostParam, request: Request, body: SecretBody = _DEFAULTS) -> dict[str, Any]:
    """A short-lived key for a browser. It opens /v1/realtime with that session, and no other route."""
    model = (await host.choose(REALTIME, body.session.get("model"), suits_session(body.session.get("type")))).model
    session = options.updated(model, options.first_options(model, None), body.session, "session")
    options.settings_of(model, session)  # it refuses an unknown voice
    expires_at = int(time.time()) + body.expires_after.seconds
    value = request.app.state.client_secrets.issue(expires_at, body.session | {"model": model.name})
    return {"value": value, "expires_at": expires_at, "session": options.echo(model, session, f"sess_{new_id()}")}
