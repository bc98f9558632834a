import numpy as np
import pytest
from support.questions import spoken
from transformers import WhisperFeatureExtractor

from omni_orchestrate.stages import SetupError
from omni_orchestrate.stages.turn_taking.smart_turn import SAMPLES, SmartTurn, log_mel


def test_its_features_equal_transformers():
    sound = np.pad(speech := spoken("How far away is the moon?"), (SAMPLES - len(speech), 0))
    expected = WhisperFeatureExtractor(chunk_length=8)(sound, sampling_rate=16000, do_normalize=True).input_features
    np.testing.assert_allclose(log_mel(sound), expected[0], atol=2e-4)


def test_a_file_that_is_another_model_is_named(tmp_path):
    (tmp_path / "turn.onnx").write_bytes(b"not a model")
    with pytest.raises(SetupError, match=r"turn\.onnx is not a Smart Turn"):
        SmartTurn(str(tmp_path / "turn.onnx"))
