"""`omni-orchestrate serve`. HTTP has a thread of its own, so /health answers while this one loads the models."""

import argparse
import asyncio
import contextlib
import ipaddress
import socket
import threading
from collections.abc import Iterator

import uvicorn

from ..agent import record_files
from ..errors import PipelineError, UsageError
from ..pipeline import Pipeline
from ..server.api_errors import log
from ..server.app import make_app
from ..server.draining import DrainingServer
from ..server.host import Host
from ..server.model import ServedModel
from ..server.service import Service
from ..server.stalls import guarded_protocol
from ..server.telemetry import Telemetry
from ..server.trace import TraceFile
from .graph_argument import load_graphs

# Longer than clients keep an idle connection, or one of them sends a request just as we close it.
_KEEP_ALIVE_SECONDS = 130
_PING_SECONDS = 60  # to answer a ping, after which a client counts as gone


def main(arguments: argparse.Namespace) -> int:
    """Returns after SIGTERM or Ctrl-C, which the command line turns into `SystemExit`."""
    graphs, key = load_graphs(arguments), arguments.api_key
    for name, given in (("API", key), ("admin", arguments.admin_key)):
        if given is not None and not (given and given == given.strip() and given.isascii() and given.isprintable()):
            raise UsageError(f"the {name} key must be printable ASCII, not empty, and with no space at either end")
    models = [ServedModel(graph, name) for name, graph in graphs.items()]
    for model in models:
        if not model.routes:
            log.warning("'%s' serves no route. %s", model.name, model.why_no_routes())
        if warning := model.role_warning():
            log.warning("'%s': %s", model.name, warning)
        if model.graph.agent.record_folder:
            record_files.prepare(model.graph.agent.record_folder)
    with contextlib.ExitStack() as cleanup:
        server_socket = cleanup.enter_context(_listen(arguments.host, arguments.port))
        address, port = server_socket.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("anyone who can reach %s can use it. Set --api-key.", url)
        trace = cleanup.enter_context(contextlib.closing(TraceFile(arguments.trace))) if arguments.trace else None
        if telemetry := Telemetry.from_environment():
            cleanup.callback(telemetry.close)
        host = Host(models, trace, telemetry, log_prompts=arguments.log_prompts)
        config = uvicorn.Config(
            make_app(host, key, arguments.admin_key),
            http=guarded_protocol(host.graph.serve.upload_seconds),
            log_config=None,
            log_level="warning",
            access_log=False,
            ws="websockets-sansio",
            ws_max_size=host.graph.serve.body_mib << 20,
            ws_ping_timeout=_PING_SECONDS,
            ws_per_message_deflate=False,  # sound does not shrink enough to pay for it
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = DrainingServer(config, host, arguments.drain_seconds)
        # In this order, so that the pipeline closes only after HTTP has drained.
        with contextlib.ExitStack() as outlives_http, _running(server, server_socket) as ended:
            log.info("Listening on %s", url)
            try:
                host.attach(outlives_http.enter_context(Pipeline(host.graph, progress=False, local_files=False)))
            finally:
                host.starting = False
            try:
                asyncio.run(_load(host))
                if any(model.routes for model in models):
                    log.info("Ready. Try it at %s/ or give a client the base URL %s/v1", url, url)
                else:
                    log.warning("Ready. But it serves no route, and will refuse every request: see the warning above.")
                while not ended.wait(0.5):  # a signal that another thread receives does not end a wait
                    pass
            except SystemExit:
                log.info("Stopping. Running requests and calls have %d s to finish.", arguments.drain_seconds)
            else:
                raise PipelineError("the HTTP server has stopped")
    return 0


async def _load(host: Host) -> None:
    """Waits until each graph has loaded or failed. Raises the first one's error if all have failed."""

    async def load(service: Service) -> PipelineError | None:
        try:
            await service.loaded()
        except PipelineError as error:
            if len(host.services) > 1:
                log.error("'%s' did not start: %s", service.model.name, error)
            return error
        return None

    errors = await asyncio.gather(*map(load, host.services))
    if errors[0] and all(errors):
        raise errors[0]


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        server_socket = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Connections inherit it. Without it, the first audio waits 40 ms for the headers to be acknowledged.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket


@contextlib.contextmanager
def _running(server: uvicorn.Server, server_socket: socket.socket) -> Iterator[threading.Event]:
    ended = threading.Event()

    def run() -> None:
        try:
            server.run([server_socket])
        finally:
            ended.set()

    threading.Thread(target=run, name="http", daemon=True).start()
    try:
        yield ended
    finally:
        server.should_exit = True
        ended.wait()
