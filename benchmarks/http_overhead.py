"""What HTTP adds to the time to first audio. The budget is 10% or 10 ms, whichever is more.

    python benchmarks/http_overhead.py [GRAPH] [--rounds N]

GRAPH must read text aloud. It runs twice at once, in this process and behind `omni-orchestrate serve`, and the two
take the same requests in turn, so that a drift in the machine's speed touches both. Then 32 clients ask at once
and half of them leave; every stage must be idle a second after the last has ended. The exit status is 1 over budget.
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from omni_orchestrate import Pipeline

TEXTS = ["Hello there.", "The sky is blue because air scatters short waves most.", "Your order ships on Monday."]
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer bench"}
CLIENTS = {
    "pcm, as pipecat asks": {"response_format": "pcm"},
    "mp3 in SSE, as LiveKit asks": {"response_format": "mp3", "stream_format": "sse"},
}


@contextmanager
def served(graph: str) -> Iterator[http.client.HTTPConnection]:
    command = [sys.executable, "-m", "omni_orchestrate", "serve", graph, "--port", "0", "--api-key", "bench"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            lines = ""
            while not (ready := re.search(r"Ready\. .*?:(\d+)/", lines)):
                if not (line := server.stderr.readline()):
                    raise SystemExit(lines)
                lines += line
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield http.client.HTTPConnection("127.0.0.1", int(ready[1]))
        finally:
            server.terminate()
            server.wait()


def direct(pipeline: Pipeline, text: str, seed: int) -> float:
    began = time.perf_counter()
    with pipeline.stream({"text": text, "seed": seed, "outputs": ["audio"]}) as stream:
        return [time.perf_counter() - began for _ in stream][0]  # noqa: RUF015  (the rest must end before the next)


def over_http(connection: http.client.HTTPConnection, fields: dict[str, str], text: str, seed: int) -> float:
    began = time.perf_counter()
    connection.request(
        "POST", "/v1/audio/speech", json.dumps({"input": text, "seed": seed, **fields}).encode(), HEADERS
    )
    response = connection.getresponse()
    response.readline() if "stream_format" in fields else response.read(2)
    seconds, rest = time.perf_counter() - began, response.read()
    if response.status != 200:
        raise SystemExit(f"the server said {response.status}: {rest!r}")
    return seconds


def seconds_until_idle(connection: http.client.HTTPConnection) -> float:
    def client(stays: bool) -> None:
        body = {"input": TEXTS[0] if stays else "Go on. " * 500, "response_format": "pcm"}
        with closing(http.client.HTTPConnection(connection.host, connection.port)) as own:
            own.request("POST", "/v1/audio/speech", json.dumps(body).encode(), HEADERS)
            with own.getresponse() as response:
                assert response.status == 200
                response.read(None if stays else 2)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(client, [True, False] * 16))
    ended = time.perf_counter()
    while True:
        connection.request("GET", "/ready", headers=HEADERS)
        if not any(replica["active_requests"] for replica in json.load(connection.getresponse())["replicas"]):
            return time.perf_counter() - ended
        time.sleep(0.005)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graph", nargs="?", default="piper_tts")
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    with served(arguments.graph) as connection, Pipeline.from_yaml(arguments.graph, progress=False) as pipeline:
        ways: dict[str, Callable[[str, int], float]] = {"Pipeline.stream": partial(direct, pipeline)}
        ways |= {name: partial(over_http, connection, fields) for name, fields in CLIENTS.items()}
        names, times = list(ways), {name: list[float]() for name in ways}
        for round in range(-len(TEXTS), arguments.rounds):  # those below 0 warm up
            turn = round // len(TEXTS) % len(names)
            for name in names[turn:] + names[:turn]:
                seconds = ways[name](TEXTS[round % len(TEXTS)], abs(round))
                if round >= 0:
                    times[name].append(seconds * 1000)
        idle = seconds_until_idle(connection)
    base = times.pop("Pipeline.stream")
    budget = max(10, statistics.median(base) / 10)
    print(f"{arguments.graph}, medians of {arguments.rounds} rounds. The budget is {budget:.1f} ms.")
    print(f"{'Pipeline.stream':30}{statistics.median(base):8.1f} ms")
    added = {name: statistics.median(b - a for a, b in zip(base, times[name], strict=True)) for name in times}
    for name, values in times.items():
        print(f"{name:30}{statistics.median(values):8.1f} ms, {added[name]:+.1f} ms on the same request")
    print(f"Every stage was idle {idle * 1000:.0f} ms after the last of 32 clients had ended or left.")
    return int(max(added.values()) > budget or idle > 1)


if __name__ == "__main__":
    sys.exit(main())
