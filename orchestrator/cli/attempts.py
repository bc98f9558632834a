"""Makes a row again, with another seed, while its result is cut, stuck or rejected."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from msgspec import Struct

from ..errors import StageError
from ..graph.graph import Graph
from ..results import Result
from ..stages import ErrorCode
from ..stages.request import derive_seed

_SEED_BITS = 31  # which a spreadsheet holds exactly


class Reason(StrEnum):
    """How an attempt ended."""

    PASSED = "passed"
    CUT = "cut"
    STUCK = "stuck"
    REJECTED = "rejected"
    ERROR = "error"  # another seed would not help


# The failures that another seed may mend.
RETRIED: dict[ErrorCode | None, Reason] = {
    ErrorCode.SPEECH_CUT: Reason.CUT,
    ErrorCode.SPEECH_STUCK: Reason.STUCK,
    ErrorCode.REJECTED: Reason.REJECTED,
}


class Attempt(Struct, frozen=True, omit_defaults=True):
    """One attempt at a row, as results.jsonl records it."""

    seed: int | None
    reason: Reason
    stage: str | None
    score: float | None
    error: str | None
    stage_seeds: dict[str, int] = {}  # in place of the `seed` params of stages


@dataclass(frozen=True)
class Attempts:
    graph: Graph
    limit: int | None  # None without --attempts. A row then has one, and may end at a limit that its user set.

    def make(
        self, fields: dict[str, Any], answer: Callable[[dict[str, Any]], Result]
    ) -> Iterator[tuple[Result, Attempt]]:
        """Yields each attempt's result and record. The result has failed unless its attempt passed."""
        if self.limit and "seed" not in fields:
            fields = fields | {"seed": derive_seed(fields["id"], 1, _SEED_BITS)}
        for number in range(1, (self.limit or 1) + 1):
            request, stage_seeds = self._reseeded(fields, number) if number > 1 else (fields, {})
            result = self._judged(answer(request))
            reason = RETRIED.get(result.error_code, Reason.ERROR) if result.error else Reason.PASSED
            score = result.verdict.score if result.verdict else None
            yield result, Attempt(result.seed, reason, result.ended_by, score, result.error, stage_seeds)
            if result.error_code not in RETRIED:
                return

    def _judged(self, result: Result) -> Result:
        """Fails a result that reached a limit, or that has a verdict against it."""
        if result.error:
            return result
        if self.limit and result.finish_reason == "length":
            return result.fail(StageError(str(result.ended_by), "cut it at a limit", code=ErrorCode.SPEECH_CUT))
        if (verdict := result.verdict) and not verdict.passed:
            message = f"rejected it: {verdict.reason}" if verdict.reason else "rejected it"
            return result.fail(StageError(self._rejecting_stage(result), message, code=ErrorCode.REJECTED))
        return result

    def _rejecting_stage(self, result: Result) -> str:
        def holds_verdict(output: Any) -> bool:
            return any(piece is result.verdict for piece in (output if isinstance(output, list) else [output]))

        edges = self.graph.outputs | self.graph.taps
        return next(edges[name].source for name, output in result.outputs.items() if holds_verdict(output))

    def _reseeded(self, fields: dict[str, Any], number: int) -> tuple[dict[str, Any], dict[str, int]]:
        """Returns the request of that attempt, and its seeds for the stages that ignore the request's seed."""
        params, stage_seeds = dict(fields.get("params", {})), {}
        for name, node in self.graph.nodes.items():
            if (own_seed := node.params(params.get(name, {}))[1].seed) is not None:
                stage_seeds[name] = derive_seed(own_seed, number, _SEED_BITS)
                params[name] = params.get(name, {}) | {"seed": stage_seeds[name]}
        return fields | {"seed": derive_seed(fields["seed"], number, _SEED_BITS), "params": params}, stage_seeds
