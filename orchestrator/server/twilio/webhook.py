"""POST /twilio/voice. Its TwiML connects the call to the stream, and comes back here whenever that closes."""

from urllib.parse import parse_qsl, urlencode
from xml.etree.ElementTree import Element, tostring

from cachetools import TTLCache
from fastapi import APIRouter, Request, Response, WebSocket

from ...agent import transcript
from ...agent.record import off_loop
from ...agent.record_files import RESUME_SECONDS, final_ending, folder_of
from ...agent.transcript import BadRecord, Connected, Ended
from ...graph.capabilities import REALTIME
from ...stages.errors import suggest
from ..api_errors import ApiError, log
from ..host import Host
from ..model import ServedModel
from ..service import Service
from ..sockets import serve_socket
from .account import STREAM, VOICE, Account, public_url
from .stream import TwilioSession, identity_of

_LONGEST_FORM = 1 << 16  # bytes. It is read before its signature is checked.
_MOST_FAILURES = 20  # streams of one call that no server took
_MOST_STREAMS = 100  # of one call


def twilio_routes(host: Host, account: Account) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    endings = TTLCache[str, Ended](4096, RESUME_SECONDS)  # by ticket, for a graph that keeps no records

    def check(service: Service, name: str | None, request: Request | WebSocket, form: list[tuple[str, str]]) -> None:
        account.check(request, form)
        if name and not host.named(name):  # a typing mistake must not put callers through to another agent
            names = [other.model.name for other in host.services]
            raise ApiError(f"there is no graph {name[:64]!r}. {suggest(name, names)}", "model", status=404)
        (model := service.model).require(REALTIME)
        if not _takes_calls(model):
            message = (
                f"'{model.name}' cannot take calls, which need a graph that listens and speaks, such as voice_agent"
            )
            raise ApiError(message, code="unsupported_route")

    @router.post(VOICE)
    async def voice(request: Request) -> Response:
        service = host.find(REALTIME, name := request.query_params.get("model"), _suits)
        try:
            check(service, name, request, form := await _read_form(request))
            twiml = await _next_verbs(service, name, request, dict(form))
        except ApiError as error:
            service.metrics.count(VOICE, error.status)
            log.warning("%s %d: %s", VOICE, error.status, error)  # Twilio shows the caller nothing
            raise
        service.metrics.count(VOICE, 200)
        return Response(tostring(_verb("Response", *twiml), "UTF-8", xml_declaration=True), media_type="text/xml")

    async def _next_verbs(service: Service, name: str | None, request: Request, form: dict[str, str]) -> list[Element]:
        id, caller, called = (form.get(field, "") for field in ("CallSid", "From", "To"))
        ticket, count = request.query_params.get("ticket"), request.query_params.get("streams", "")
        streams = int(count) if count.isdecimal() and len(count) < 9 else 0  # that the call has opened
        parameters = {"ticket": ticket or account.ticket(id, caller, called), "caller": caller, "called": called}
        identity, root = identity_of(account, id, parameters), service.model.graph.agent.record_folder
        try:
            lines = await off_loop(lambda: transcript.read(folder_of(root, id, identity.secret))) if root else []
        except (BadRecord, OSError) as error:
            log.error("cannot be resumed: %s", error, extra={"request_id": id})
            return [_verb("Hangup")]
        failures = streams - sum(isinstance(line, Connected) for line in lines)
        ending = final_ending(lines) or endings.get(identity.secret)
        if ending and ending.number:
            return [_verb("Dial", text=ending.number)]
        if ending or (streams and not root) or failures >= _MOST_FAILURES or streams >= _MOST_STREAMS:
            return [_verb("Hangup")]
        if not streams and not lines and service.sessions >= service.model.graph.conversation.sessions:
            return [_verb("Reject", reason="busy")]
        nouns = (_verb("Parameter", name=key, value=value) for key, value in parameters.items() if value)
        query = urlencode({"ticket": parameters["ticket"], "streams": streams + 1} | ({"model": name} if name else {}))
        path = f"{STREAM}/{name}" if name else STREAM  # Twilio takes no query in a stream's address
        return [
            *([_verb("Pause", length="1")] if failures > 0 else []),
            _verb("Connect", _verb("Stream", *nouns, url=public_url(request, path))),
            _verb("Redirect", text=f"{public_url(request, VOICE)}?{query}", method="POST"),
        ]

    @router.websocket(STREAM)
    @router.websocket(STREAM + "/{model:path}")
    async def stream(socket: WebSocket) -> None:
        service = host.find(REALTIME, name := socket.path_params.get("model"), _suits)

        async def open(_: str) -> TwilioSession:
            try:
                check(service, name, socket, [])
            except ApiError as error:
                log.warning("%s %d: %s", STREAM, error.status, error)
                raise
            await service.loaded()
            return TwilioSession(service, account, endings)

        await serve_socket(service, socket, STREAM, open)

    return router


def _takes_calls(model: ServedModel) -> bool:
    return bool(model.takes_speech and model.answers and model.audio)


def _suits(model: ServedModel) -> tuple[bool, bool]:
    """Prefers a graph that is known to listen to one whose thinker has never loaded."""
    return _takes_calls(model), model.takes_calls


async def _read_form(request: Request) -> list[tuple[str, str]]:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > _LONGEST_FORM:
            raise ApiError(f"the form is larger than {_LONGEST_FORM >> 10} KiB", status=413)
    return parse_qsl(body.decode(errors="replace"), keep_blank_values=True)


def _verb(tag: str, /, *nouns: Element, text: str | None = None, **attributes: str) -> Element:
    element = Element(tag, attributes)
    element.text = text
    element.extend(nouns)
    return element
