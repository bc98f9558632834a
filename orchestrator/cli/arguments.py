"""The commands and their flags."""

import argparse
import contextlib
import os
from collections.abc import Callable
from importlib.metadata import version

AUDIO_FORMATS = ("wav", "mp3", "opus", "aac", "flac", "pcm")  # the server's, whose module is slow to import


def _whole_number(allowed: range, description: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and int(text) in allowed):
            raise argparse.ArgumentTypeError(f"'{text}' is not {description}")
        return int(text)

    return parse


_positive = _whole_number(range(1, 2**63), "a whole number above 0")
_seed = _whole_number(range(2**62), "a whole number from 0 to 2**62 - 1")
_attempts = _whole_number(range(1, 1001), "a whole number from 1 to 1000")
_port = _whole_number(range(65536), "a port, from 0 to 65535")


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.001 <= float(text) <= 100_000:
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0.001 to 100000")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("omni-orchestrate", description="Serve models that listen, think and speak.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('omni-orchestrate')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    graph = argparse.ArgumentParser(add_help=False)
    graph.add_argument("graph", metavar="GRAPH", help="a YAML file, or the name of a shipped graph")
    graph.add_argument("--set", action="append", default=[], metavar="PATH=VALUE", help="override a key of the graph")
    graphs = argparse.ArgumentParser(add_help=False)
    graphs.add_argument("graph", nargs="+", metavar="GRAPH", help="YAML files, or the names of shipped graphs")
    graphs.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="[GRAPH:]PATH=VALUE",
        help="override a key of all graphs, or one",
    )

    init = commands.add_parser("init", help="print a shipped graph; without NAME, list them")
    init.add_argument("name", nargs="?", metavar="NAME")

    check = commands.add_parser("check", parents=[graphs], help="validate a graph and show its placement")
    check.add_argument("--gpus", type=int, metavar="N", help="plan for a machine with N GPUs, not for this one")

    commands.add_parser(
        "download", parents=[graphs], help="fetch the graphs' models, so that they start with no network"
    )

    run = commands.add_parser("run", parents=[graph], help="answer requests into a folder")
    run.description = "Without --text, --audio, --image, --video or --input, it reads a prompt from each line of stdin."
    run.add_argument("--text", help="one prompt")
    run.add_argument("--audio", action="append", default=[], metavar="FILE", help="a sound for that prompt")
    run.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture for that prompt")
    run.add_argument("--video", action="append", default=[], metavar="FILE", help="a video for that prompt")
    run.add_argument("--input", metavar="FILE", help="requests as JSON Lines, plain text, Markdown, CSV or TSV")
    run.add_argument("--out", default="out", metavar="DIR", help="for ID.wav and results.jsonl (default: out)")
    run.add_argument("--resume", action="store_true", help="skip the requests that DIR has finished")
    run.add_argument(
        "--redo-changed", action="store_true", help="as --resume, and redo what a changed row or graph alters"
    )
    run.add_argument(
        "--attempts", type=_attempts, metavar="N", help="make a cut, stuck or rejected request up to N times in all"
    )
    run.add_argument("--audio-format", choices=AUDIO_FORMATS, default="wav", type=str.lower, help="(default: wav)")
    run.add_argument("--subtitles", choices=["srt", "vtt"], type=str.lower, help="also write ID.srt or ID.vtt")
    run.add_argument("--concurrency", type=_positive, default=32, metavar="N", help="requests at once (default: 32)")
    for name in ("voice", "language", "instructions", "seed"):
        run.add_argument(f"--{name}", type=int if name == "seed" else str, help="for requests that give none")
    run.add_argument("--enter-at", metavar="STAGE", help="give the prompts to this stage, and skip those before it")
    run.add_argument("--prompt", metavar="TEXT", help="words that the listener should expect, such as names")
    run.add_argument("--reference", metavar="FILE", help="a clip to clone, for requests that give no voice")
    run.add_argument("--reference-text", metavar="TEXT", help="what is said in that clip")

    serve = commands.add_parser("serve", parents=[graphs], help="answer over HTTP, as OpenAI's API does")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: 8000)")
    serve.add_argument(
        "--api-key",
        default=os.environ.get("OMNI_ORCHESTRATE_API_KEY"),
        metavar="KEY",
        help="what every route to the graph then needs (default: $OMNI_ORCHESTRATE_API_KEY)",
    )
    serve.add_argument(
        "--admin-key",
        default=os.environ.get("OMNI_ORCHESTRATE_ADMIN_KEY"),
        metavar="KEY",
        help="turn on the routes that scale and restart stages (default: $OMNI_ORCHESTRATE_ADMIN_KEY)",
    )
    serve.add_argument(
        "--drain-seconds",
        type=_positive,
        default=30,
        metavar="N",
        help="how long running requests and calls may go on after SIGTERM (default: 30)",
    )
    serve.add_argument("--log-prompts", action="store_true", help="log prompts, and errors that may quote them")

    bench = commands.add_parser("bench", parents=[graph], help="measure first audio, gaps and each stage's load")
    pace = bench.add_mutually_exclusive_group()
    pace.add_argument("--concurrency", type=_positive, default=1, metavar="N", help="streams at once (default: 1)")
    pace.add_argument("--rate", type=_rate, metavar="R", help="arrivals a second, at random (Poisson)")
    bench.add_argument("--requests", type=_positive, default=16, metavar="N", help="in all (default: 16)")
    prompts = bench.add_mutually_exclusive_group()
    prompts.add_argument("--text", action="append", help="a prompt, in place of the built-in ones; may be repeated")
    prompts.add_argument("--input", metavar="FILE", help="requests, as for `run`; they repeat as needed")
    bench.add_argument("--seed", type=_seed, default=0, help="for arrivals, and requests that give none (default: 0)")
    bench.add_argument("--out", default="out", metavar="DIR", help="for the JSON and the plot (default: out)")
    for command in (run, bench):
        layout = command.add_argument_group("how to read --input, where the file alone does not tell")
        layout.add_argument("--format", choices=["jsonl", "text", "table", "markdown"], help="in place of a guess")
        layout.add_argument("--header-line", type=_positive, metavar="N", help="the line of a table's header")
        layout.add_argument("--quotes", choices=["csv", "literal"], help="whether they enclose cells, or are just text")
        layout.add_argument(
            "--ignore-column", action="append", default=[], metavar="NAME", help="leave it out; may be repeated"
        )
    for command in (run, serve):
        command.add_argument("--trace", metavar="FILE", help="write each request's timeline, for Perfetto to open")
    for command in (run, serve, bench):
        levels = ["debug", "info", "warning", "error"]
        command.add_argument("--log-level", choices=levels, default="info", type=str.lower, help="(default: info)")
        command.add_argument(
            "--log-format", choices=["text", "json"], default="text", type=str.lower, help="(default: text)"
        )
    return parser
