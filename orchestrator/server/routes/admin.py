"""POST /admin/stages/STAGE/scale and /restart, which exist only with an admin key."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, StrictInt

from ...errors import ScalingConflict, StageError
from ...stages.errors import suggest
from ..api_errors import ApiError, log_failure
from ..bodies import BodyRoute
from ..host import Host, HostParam

router = APIRouter(prefix="/admin/stages/{stage}", route_class=BodyRoute)


class ScaleBody(BaseModel, extra="forbid"):
    replicas: StrictInt


@router.post("/scale")
async def scale_stage(host: HostParam, stage: str, body: ScaleBody) -> dict[str, Any]:
    """It answers when that many replicas are ready."""
    return await _change(host, stage, body.replicas)


@router.post("/restart")
async def restart_stage(host: HostParam, stage: str) -> dict[str, Any]:
    """It answers when every replica has been replaced."""
    return await _change(host, stage, None)


async def _change(host: Host, stage: str, replicas: int | None) -> dict[str, Any]:
    """Scale a stage, or with None restart it. The change goes on if the client leaves."""
    if stage not in (stages := host.graph.nodes):
        raise ApiError(f"there is no stage {stage!r}. {suggest(stage, stages)}", "stage", status=404)
    try:
        await (host.pipeline.arestart(stage) if replicas is None else host.pipeline.ascale(stage, replicas))
    except ValueError as error:
        raise ApiError(str(error), "replicas") from None
    except ScalingConflict as error:
        raise ApiError(str(error), "replicas", status=409, code="scaling_conflict", stage=stage) from None
    except StageError as error:
        log_failure(None, error, with_prompts=host.log_prompts)
        raise
    current = [asdict(replica) for replica in await host.replicas() or () if replica.stage == stage]
    return {"stage": stage, "replicas": current}
