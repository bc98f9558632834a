"""A Piper voice with three speakers and random weights, made and exported by Piper's own training code."""

import json
import warnings

import torch
from piper.train.vits.models import SynthesizerTrn


def make_choir(folder, like):
    """`like` is a voice whose phonemes it takes."""
    torch.manual_seed(0)
    decoder = "2", (3,), ((1, 2),), (8, 8, 4), 32, (16, 16, 8)
    model = SynthesizerTrn(256, 16, 32, 16, 16, 16, 2, 1, 3, 0, *decoder, n_speakers=3, gin_channels=8).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model.dec.remove_weight_norm()
        for parameter in model.dec.parameters():
            parameter.normal_(std=0.1)

        def forward(ids, lengths, scales, sid):
            return model.infer(ids, lengths, sid, scales[0], scales[1], scales[2])[0].unsqueeze(1)

        model.forward = forward
        torch.onnx.export(
            model,
            (torch.randint(256, (1, 20)), torch.tensor([20]), torch.tensor([0.6, 1, 0.8]), torch.tensor([0])),
            folder / "choir.onnx",
            opset_version=15,
            dynamo=False,
            input_names=["input", "input_lengths", "scales", "sid"],
            output_names=["output"],
            dynamic_axes={"input": {1: "phonemes"}, "output": {3: "time"}},
        )
    own = {"num_speakers": 3, "speaker_id_map": {"alto": 0, "bass": 1, "tenor": 2}, "audio": {"sample_rate": 16000}}
    (folder / "choir.onnx.json").write_text(json.dumps(json.loads(like.config_file.read_bytes()) | own))
    return folder / "choir.onnx"
