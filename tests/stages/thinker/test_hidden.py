"""Several readers of one thinker's hidden states, on real Ray and on both engines."""

import pytest
import torch
from support.engines import BOTH, state_error, states_of
from support.omni_reference import REQUESTS, answer, model_of

from omni_orchestrate import Pipeline

pytestmark = pytest.mark.usefixtures("cluster")

READERS = """
from omni_orchestrate.stages import Hidden, HiddenAsk, Stage

def plain(hidden: Hidden) -> list:
    return [hidden.layers, *hidden.states.shape[:2]]

class Asking(Stage):
    inputs = outputs = {"hidden": Hidden}

    def asks(self):
        return {"hidden": HiddenAsk([2], prompt_only=True)}

    def receive(self, job, port, data):
        job.emit("hidden", data)

    def end(self, job, port):
        job.finish()
"""


@pytest.mark.parametrize("engine", [pytest.param("native", marks=pytest.mark.slow), *BOTH[1:]])
def test_each_reader_gets_the_layers_and_positions_that_it_named(omni_checkpoint, tmp_path, engine):
    (readers := tmp_path / "readers.py").write_text(READERS)
    thinker = {"engine": engine, "hidden_layers": [1, -1], "extract_layers": [1, 2, 3, 4], "context": 1024}
    overrides = {f"stages.thinker.{key}": value for key, value in (thinker | {"memory_gib": 0.05}).items()}
    overrides |= {"model": str(omni_checkpoint), "device": "cpu", "stages.talker.cache_tokens": 2048}
    for name in ("plain", "Asking"):
        overrides[f"stages.{name.lower()}"] = {"uses": f"{readers}:{name}", "inputs": ["thinker.hidden"]}
    ports = {"states": "thinker.hidden", "tokens": "thinker.tokens", "plain": "plain", "asked": "asking.hidden"}
    with Pipeline.from_yaml("qwen3_omni", overrides | {f"outputs.{name}": ports[name] for name in ports}) as pipeline:
        results = {name: pipeline.generate(REQUESTS[name]) for name in ("text", "sound", "picture")}
    for name, result in results.items():
        states, asked = result.outputs["states"], result.outputs["asked"]
        positions = result.prompt_tokens + len(result.token_ids) - 1
        assert (states.layers, *states.states.shape[:2]) == ([1, 4], positions, 2)
        assert result.outputs["plain"] == [[[1, 4], positions, 2]]
        assert (asked.layers, *asked.states.shape[:2]) == ([2], result.prompt_tokens, 1)
        assert result.codes.tolist() == answer(omni_checkpoint, name).codes
    text = results["text"]
    ids = text.outputs["tokens"].prompt.ids + text.token_ids[:-1]
    expected = states_of(model_of(omni_checkpoint).thinker.model, ids, [1, 4, 2])
    assert state_error(torch.as_tensor(text.outputs["states"].states), expected[:, :2]) < 1e-3
    assert state_error(torch.as_tensor(text.outputs["asked"].states), expected[: text.prompt_tokens, 2:]) < 1e-3
