"""Puts a hub model into the cache ahead of time, so that it later loads with no network."""

from fnmatch import fnmatch
from typing import Any

from ..errors import SetupError
from .hub import is_hub_name, pin, require_file, split_revision

# Weights for other frameworks, and the pictures and samples of a model's card.
_UNREAD = (
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.gguf", "*.tflite", "onnx/*", "openvino/*"),
    *("coreml/*", "original/*", "*.pt", "*.pth", "*.png", "*.jpg", "*.gif", "*.mp4", "*.wav", "*.mp3"),
)


def download_model(model: str, options: Any = None, *, first: str = "config.json") -> bool:
    """`Stage.download` for a model in transformers' layout. `first` is a file that it must have."""
    require_file(model, first)
    if is_hub_name(model):
        pinned = pin(model, first)
        files = [file for file in _listing(pinned) if not any(fnmatch(file, pattern) for pattern in _UNREAD)]
        for file in files:
            folder = file[: file.rfind("/") + 1]
            if not (file.endswith(".bin") and any(fnmatch(other, f"{folder}*.safetensors") for other in files)):
                require_file(pinned, file)
    return True


def _listing(model: str) -> list[str]:
    from huggingface_hub import list_repo_files

    repository, revision = split_revision(model)
    try:
        return list_repo_files(repository, revision=revision)
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise SetupError(f"the files of model '{model}' could not be listed: {error}") from error
