"""Smart Turn for all conversations. It loads when one first asks for `semantic_vad`, and none waits long for that."""

import asyncio
import threading
from concurrent.futures import Future

from cachetools import TTLCache, cached

from ..stages import SetupError
from ..stages.payloads import Array
from ..stages.turn_taking.smart_turn import SmartTurn

_RETRY_SECONDS = 600  # after it could not be loaded
_PATIENCE_SECONDS = 2

_loaded: dict[str, SmartTurn] = {}


@cached(TTLCache(16, _RETRY_SECONDS), lock=threading.Lock())
def load(model: str) -> Future[SmartTurn]:
    def run() -> None:
        try:
            _loaded[model] = _loaded.get(model) or SmartTurn(model)
            loading.set_result(_loaded[model])
        except SetupError as error:
            loading.set_exception(error)

    loading: Future[SmartTurn] = Future()
    loading.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return loading


async def has_finished(model: str, samples: Array) -> bool:
    """Raises `SetupError` if the model is not to be had now."""

    def judge() -> bool:
        return load(model).result(_PATIENCE_SECONDS).has_finished(samples) > 0.5

    try:
        return await asyncio.to_thread(judge)
    except TimeoutError:
        raise SetupError(f"model '{model}' is still being fetched") from None
