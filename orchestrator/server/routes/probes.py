"""GET /health (should the server be restarted?), /ready (can it take requests?) and /metrics."""

from dataclasses import asdict
from typing import Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import JSONResponse

from ...results import Replica
from .. import caller
from ..host import Host, HostParam
from ..response import JSON, media_types
from ..service import FirstLoad, Service

GraphState = Literal["loading", "ready", "restarting", "failed"]

_PUBLIC_FIELDS = ("stage", "index", "state", "restarts")  # of a replica

router = APIRouter()


@router.get("/health", responses={503: {"description": "It cannot recover by itself.", "content": {JSON: {}}}})
async def health(host: HostParam) -> JSONResponse:
    """It fails only if no graph can recover by itself, so not while a stage loads or restarts."""
    if host.starting:
        return JSONResponse({"status": "alive"})
    if (replicas := await host.replicas()) is None:
        return JSONResponse({"status": "failed", "cause": "the pipeline has stopped"}, 503)
    causes = {service.model.name: _failure(host, service, replicas) for service in host.services}
    if all(causes.values()):
        return JSONResponse({"status": "failed", "cause": "; ".join(dict.fromkeys(map(str, causes.values())))}, 503)
    failed = {name: cause for name, cause in causes.items() if cause}
    return JSONResponse({"status": "alive", **({"failed": failed} if failed else {})})


@router.get("/ready", responses={503: {"description": "No graph works, or one still loads.", "content": {JSON: {}}}})
async def ready(host: HostParam) -> JSONResponse:
    replicas = await host.replicas()
    nodes, working = host.graph.nodes, {replica.stage for replica in replicas or () if replica.state == "ready"}
    unloaded = [name for name, node in nodes.items() if node.on_demand and name not in working and replicas is not None]
    missing = [stage for stage in nodes if stage not in working and stage not in unloaded]
    states = {service.model.name: _state(host, service, replicas or [], missing) for service in host.services}
    is_ready = "ready" in states.values() and not ("loading" in states.values() and host.awaits_loads)
    shown = [asdict(replica) for replica in replicas or ()]
    if not caller.has_key.get():
        shown = [{field: replica[field] for field in _PUBLIC_FIELDS} for replica in shown]
    body = {"ready": is_ready, "waiting_for": missing, "unloaded": unloaded, "graphs": states, "replicas": shown}
    return JSONResponse(body, 200 if is_ready else 503)


def _state(host: Host, service: Service, replicas: list[Replica], missing: list[str]) -> GraphState:
    if _failure(host, service, replicas):
        return "failed"
    if set(service.names.values()).isdisjoint(missing):
        return "ready"
    return "loading" if service.first_load is FirstLoad.PENDING else "restarting"


def _failure(host: Host, service: Service, replicas: list[Replica]) -> str | None:
    """Returns why the graph cannot recover by itself, if it cannot."""
    living = {replica.stage for replica in replicas if replica.state != "dead"}
    given_up = {replica.stage for replica in replicas} - living
    stages = service.names.values()
    if dead := [stage for stage in stages if stage in given_up and not host.graph.nodes[stage].on_demand]:
        return f"every replica of {' and '.join(dead)} has been given up"
    if service.first_load is FirstLoad.INVALID:
        return "`serve.voices` names a voice that the model does not have"
    return None


@router.get("/metrics", response_class=Response, responses=media_types("text/plain"))
async def metrics(host: HostParam) -> Response:
    return Response(host.metrics.render(await host.replicas() or []), media_type=CONTENT_TYPE_LATEST)
