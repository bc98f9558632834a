"""Puts a hub model into the cache ahead of time, so that it later loads with no network."""

from collections.abc import Collection
from fnmatch import fnmatch
from typing import Any

from ..contract import Stage
from ..errors import SetupError
from ..options import ModelOptions
from .hub import audio_tokenizer_of, is_hub_name, pin, read_json, read_weight_map, require_file, split_revision

# Weights for other frameworks, what training left behind, and the pictures and samples of a model's card.
_UNREAD = (
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.gguf", "*.tflite", "*.nemo", "*.pt", "*.pth", "*.ckpt"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "checkpoint-*/*", "runs/*"),
    *("*.png", "*.jpg", "*.jpeg", "*.gif", "*.pdf", "*.mp4", "*.wav", "*.mp3", "*.flac"),
)
_WEIGHTS = (".safetensors", ".bin")
# A loader reads the first of these that a folder has.
_PREFERRED = (
    *("model.safetensors.index.json", "model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin"),
)


def download_model(model: str, options: Any = None, *, first: str = "config.json") -> bool:
    """Implements `Stage.download` for a model in transformers' layout. `first` is a file that it must have."""
    require_file(model, first)
    if is_hub_name(model):
        pinned = pin(model, first)
        files = [file for file in _listing(pinned) if not any(fnmatch(file, pattern) for pattern in _UNREAD)]
        wanted = [file for file in files if not file.endswith(_WEIGHTS)]
        if not (isinstance(options, ModelOptions) and options.weights == "random"):
            configs = [file for file in files if file.rpartition("/")[2] == first]
            wanted += [file for config in configs for file in _weights(pinned, config, files)]
        for file in wanted:
            require_file(pinned, file)
        if "processor_config.json" in files and (codec := audio_tokenizer_of(pinned)) not in (None, model):
            download_model(str(codec), options)
    return True


class ModelStage(Stage):
    """Base of a stage whose `model` is in transformers' layout, in a folder or on the hub."""

    needs_model = True
    pin_model = staticmethod(pin)
    download = staticmethod(download_model)


def _weights(model: str, config: str, files: Collection[str]) -> list[str]:
    """Returns the one set of weights that is loaded with a config, of the several that its folder may hold."""
    folder = config[: config.rfind("/") + 1]
    names = filter(None, [read_json(model, config).get("transformers_weights"), *_PREFERRED])
    if (chosen := next((f"{folder}{name}" for name in names if f"{folder}{name}" in files), None)) is None:
        # vLLM also loads other names, such as Mistral's consolidated.safetensors.
        return [file for file in files if file.endswith(".safetensors") and file[: file.rfind("/") + 1] == folder]
    if not chosen.endswith(".json"):
        return [chosen]
    return sorted({f"{folder}{shard}" for shard in read_weight_map(model, chosen).values()})


def _listing(model: str) -> list[str]:
    from huggingface_hub import list_repo_files

    repository, revision = split_revision(model)
    try:
        return list_repo_files(repository, revision=revision)
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise SetupError(f"the files of model '{model}' could not be listed: {error}") from error
