"""The command line. It imports a command's code only to run it, so that --help answers at once."""

import argparse
import contextlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .errors import GraphError, PipelineError, UsageError

if TYPE_CHECKING:
    from .graph import Graph


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 all done, 1 some request or stage failed, 2 bad usage or graph, 128 + N cut short by signal N."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # JSON is UTF-8 in any locale, and a terminal shows what it can
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        status: int = arguments.command(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it exits
        return 128 + signal.SIGPIPE
    except (UsageError, PipelineError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError | GraphError) else 1
    return status


def _interrupt(number: int, _: object) -> None:
    # A second signal ends this process at once. What it started is still cleaned up, by the keeper.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise SystemExit(128 + number)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.001 <= float(text) <= 100_000:
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0.001 to 100000")


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**62:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 0 to 2**62 - 1")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"'{text}' is not a port, from 0 to 65535")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("omni-orchestrate", description="Serve models that listen, think and speak.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    graph = argparse.ArgumentParser(add_help=False)
    graph.add_argument("graph", metavar="GRAPH", help="a YAML file, or the name of a shipped graph")
    graph.add_argument("--set", action="append", default=[], metavar="PATH=VALUE", help="override a key of the graph")

    init = commands.add_parser("init", help="print a shipped graph; without NAME, list them")
    init.add_argument("name", nargs="?", metavar="NAME")
    init.set_defaults(command=_init)

    check = commands.add_parser("check", parents=[graph], help="validate a graph and show its placement")
    check.add_argument("--gpus", type=int, metavar="N", help="plan for a machine with N GPUs, not for this one")
    check.set_defaults(command=_check)

    run = commands.add_parser("run", parents=[graph], help="answer requests into a folder")
    run.description = "Without --text, --audio, --image or --input, it reads prompts from standard input, one a line."
    run.add_argument("--text", help="one prompt")
    run.add_argument("--audio", action="append", default=[], metavar="FILE", help="a sound for that prompt")
    run.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture for that prompt")
    run.add_argument("--input", metavar="FILE", help="requests as JSON Lines, plain text, or CSV or TSV with a header")
    run.add_argument("--format", choices=["jsonl", "text", "table"], help="the input's, where its name misleads")
    run.add_argument("--out", default="out", metavar="DIR", help="for ID.wav and results.jsonl (default: out)")
    run.add_argument("--resume", action="store_true", help="skip the requests that DIR has finished")
    run.add_argument("--concurrency", type=_positive, default=32, metavar="N", help="requests at once (default: 32)")
    for name in ("voice", "language", "instructions", "seed"):
        run.add_argument(f"--{name}", type=int if name == "seed" else str, help="for requests that give none")
    run.set_defaults(command=_run)

    serve = commands.add_parser("serve", parents=[graph], help="answer over HTTP, as OpenAI's API does")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: 8000)")
    serve.add_argument(
        "--api-key",
        default=os.environ.get("OMNI_ORCHESTRATE_API_KEY"),
        metavar="KEY",
        help="what every /v1 route then needs (default: $OMNI_ORCHESTRATE_API_KEY)",
    )
    serve.add_argument(
        "--drain-seconds",
        type=_positive,
        default=30,
        metavar="N",
        help="how long running requests may go on after SIGTERM (default: 30)",
    )
    serve.add_argument("--log-prompts", action="store_true", help="log prompts, and errors that may quote them")
    serve.set_defaults(command=_serve)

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
    bench.set_defaults(command=_bench)
    for command in (run, serve):
        command.add_argument("--trace", metavar="FILE", help="write each request's timeline, for Perfetto to open")
    return parser


def _load(arguments: argparse.Namespace) -> "Graph":
    from .document import parse_override
    from .graph import Graph

    sys.path.append("")  # for `uses: package.module:Name`, as when Python is started here
    return Graph.load(arguments.graph, dict(map(parse_override, arguments.set)))


def _init(arguments: argparse.Namespace) -> int:
    from .document import shipped_graphs
    from .stages.errors import suggest

    graphs = shipped_graphs()
    if arguments.name is None:
        for name, text in graphs.items():
            print(f"{name:18}{text.splitlines()[0].removeprefix('# ')}")
    elif arguments.name in graphs:
        print(graphs[arguments.name], end="")
    else:
        raise UsageError(f"there is no shipped graph '{arguments.name}'. {suggest(arguments.name, graphs)}")
    return 0


def _check(arguments: argparse.Namespace) -> int:
    from .keeper import ray_address
    from .placement import preview

    print(preview(_load(arguments), arguments.gpus, on_cluster=bool(ray_address())))
    return 0


def _run(arguments: argparse.Namespace) -> int:
    from .job import Job

    return 1 if Job(arguments).run(_load(arguments)) else 0


def _bench(arguments: argparse.Namespace) -> int:
    from .bench.command import bench

    return 1 if bench(_load(arguments), arguments) else 0


def _serve(arguments: argparse.Namespace) -> int:
    from .server.command import serve

    serve(_load(arguments), arguments)
    return 0
