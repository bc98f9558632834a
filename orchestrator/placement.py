"""Decides each replica's device and which replicas share a GPU. It needs no Ray."""

import os
import subprocess
from dataclasses import dataclass, field

from msgspec import Struct

from .graph import Graph, Node


class Capacity(Struct, frozen=True):
    """What one machine has."""

    cpus: float
    gpus: int


class Seat(Struct):
    """One replica's place."""

    stage: str
    index: int
    cpus: float
    gpus: float = 0
    bundle: int | None = None  # replicas with the same bundle share a GPU

    @property
    def name(self) -> str:
        return f"{self.stage}/{self.index}"


@dataclass
class Placement:
    seats: list[Seat] = field(default_factory=list)
    bundles: list[int] = field(default_factory=list)  # the whole GPUs in each, all on one machine
    notice: str | None = None

    def resources(self) -> list[dict[str, float]]:
        """The bundles, as Ray takes them."""
        return [
            {"GPU": cards, "CPU": sum(seat.cpus for seat in self.seats if seat.bundle == bundle)}
            for bundle, cards in enumerate(self.bundles)
        ]


def local_cpus() -> int:
    return len(os.sched_getaffinity(0)) if "sched_getaffinity" in vars(os) else os.cpu_count() or 1


def local_capacity() -> Capacity:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        listing = ""
    gpus = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = min(gpus, sum(item.strip() not in ("", "-1") for item in visible.split(",")))
    return Capacity(local_cpus(), gpus)


def _gpus_wanted(node: Node) -> float:
    return {"cpu": 0, "auto": node.config.gpus, "cuda": node.config.gpus or 1}[node.device]


def place(graph: Graph, machines: list[Capacity]) -> Placement:
    """Raises `GraphError`, at the line of the first request that does not fit."""
    placement = Placement()
    has_gpus = any(machine.gpus for machine in machines)
    for node in graph.nodes.values():
        gpus = _gpus_wanted(node)
        if gpus and not has_gpus:
            if node.device == "cuda":
                keys = ("stages", node.name, "device") if node.config.device else ("device",)
                raise graph.document.error(
                    keys, f"stage '{node.name}' has `device: cuda`, but there is no GPU. `device: auto` uses the CPU."
                )
            gpus, placement.notice = 0, "No GPU was found, so every stage runs on the CPU, in float32."
        placement.seats += [Seat(node.name, index, node.config.cpus, gpus) for index in range(node.config.replicas)]
    _fit_cpus(graph, placement, machines)
    _fit_gpus(graph, placement, machines)
    return placement


def _fit_cpus(graph: Graph, placement: Placement, machines: list[Capacity]) -> None:
    free = [machine.cpus for machine in machines]
    for seat in sorted(placement.seats, key=lambda seat: -seat.cpus):
        if seat.cpus > max(free) + 1e-9:
            raise graph.document.error(
                ("stages", seat.stage, "cpus"),
                f"stage '{seat.stage}' asks for {seat.cpus:g} CPUs, but no machine has more than {max(free):g} left",
            )
        free[free.index(max(free))] -= seat.cpus


def _fit_gpus(graph: Graph, placement: Placement, machines: list[Capacity]) -> None:
    free = [machine.gpus for machine in machines]
    room: list[float] = []
    for seat in sorted((seat for seat in placement.seats if seat.gpus), key=lambda seat: -seat.gpus):
        seat.bundle = next((bundle for bundle, left in enumerate(room) if left + 1e-9 >= seat.gpus), None)
        if seat.bundle is None:
            cards = max(1, int(seat.gpus))
            fitting = [count for count in free if count >= cards]
            if not fitting:
                total, asked = sum(machine.gpus for machine in machines), sum(seat.gpus for seat in placement.seats)
                raise graph.document.error(
                    ("stages", seat.stage, "gpus"),
                    f"stage '{seat.stage}' asks for {seat.gpus:g} GPU, which does not fit: the graph asks for "
                    f"{asked:g} in all, and there are {total}. A share cannot span two GPUs, nor a stage two "
                    "machines. Lower `gpus` or `replicas`, or give a stage `device: cpu`.",
                )
            free[free.index(min(fitting))] -= cards
            seat.bundle = len(room)
            room.append(cards)
            placement.bundles.append(cards)
        room[seat.bundle] -= seat.gpus


def describe(graph: Graph, placement: Placement) -> str:
    """The table that `check` prints."""
    rows = [("replica", "uses", "device", "inputs")]
    for seat in placement.seats:
        device = "cpu"
        if seat.bundle is not None:
            first = sum(placement.bundles[: seat.bundle])
            cards = ",".join(str(first + card) for card in range(placement.bundles[seat.bundle]))
            device = f"gpu {cards} ({seat.gpus:g})"
        inputs = ", ".join(f"{edge.source}.{edge.source_port}" for edge in graph.inputs_of(seat.stage))
        rows.append((seat.name, graph.nodes[seat.stage].config.uses, device, inputs or "request"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    outputs = ", ".join(f"{name} = {edge.source}.{edge.source_port}" for name, edge in graph.outputs.items())
    return "\n".join([*lines, f"outputs: {outputs}", *filter(None, [placement.notice])])
