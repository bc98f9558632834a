"""Makes the process fit to import vLLM, and checks its version. It imports neither vLLM nor torch at first."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from ..errors import SetupError

OLDEST, NEWEST = (0, 32), (0, 35)  # as in the `vllm` extra
INSTALL_ADVICE = "Run `pip install '.[vllm]'` in the project's folder, or set `engine: native`."

# A stage never spans machines, so loopback serves every process that vLLM starts.
_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it connects to a public address to learn its own
    "GLOO_SOCKET_IFNAME": "lo",
    # That sampler is compiled with nvcc at start-up, and never serves a request that is greedy or has a seed.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


def check_version(version: str) -> tuple[int, ...]:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not OLDEST <= release <= NEWEST:
        oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
        raise SetupError(f"vLLM {version} is installed, but only {oldest} to {newest} are supported. {INSTALL_ADVICE}")
    return release


@contextmanager
def starting_vllm() -> Iterator[None]:
    """Import and start vLLM within this. Whatever goes wrong becomes a `SetupError` that keeps the cause."""
    if find_spec("vllm") is None:
        raise SetupError(f"`engine: vllm` needs vLLM, which is not installed. {INSTALL_ADVICE}")
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    # The scheduler runs in the stage's own process, so it steps when we do and cannot outlive a killed replica.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    try:
        import vllm
    except Exception as error:
        raise SetupError(f"vLLM cannot be imported: {type(error).__name__}: {error}. {INSTALL_ADVICE}") from error
    check_version(vllm.__version__)
    try:
        yield
    except SetupError:
        raise
    except (ImportError, AttributeError, TypeError) as error:
        raise SetupError(
            f"vLLM {vllm.__version__} lacks a package, or its API is not the one that this release was written for: "
            f"{type(error).__name__}: {error}"
        ) from error
    except Exception as error:
        raise SetupError(f"vLLM {vllm.__version__} failed to start: {type(error).__name__}: {error}") from error
