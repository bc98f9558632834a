"""The example family, installed as its author would, and the conformance suite on faults that are planted in it."""

import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from support import harness, one_codebook
from support.running import ROOT
from support.serving import Server
from support.speech import codes, spoken, tts_talker

from omni_orchestrate.stages import SetupError, kit
from omni_orchestrate.stages.codec import streaming
from omni_orchestrate.stages.registry import find_family
from omni_orchestrate.stages.talker import native

EXAMPLE = ROOT / "examples/hum"
HUM = runpy.run_path(str(EXAMPLE / "hum.py"))
Talker, Codec = HUM["Talker"], HUM["Codec"]
REQUESTS = ["Hello there.", "Good morning to you.", "So"]


class MixesRows(Talker):
    def logits(self, hidden):
        return super().logits(hidden.roll(1, 0))


class ForgetsItsPast(Codec):
    def history(self, keep, *shape):
        remember = super().history(keep, *shape)
        return lambda x, chunk: remember(x, kit.Chunk(chunk.memory * 0, chunk.frames))


class MisplacesChunks(Talker):
    """It shows only when a prompt is read in other chunks, as after a crash."""

    def embed_prefill(self, prefill, start, end):
        return super().embed_prefill(prefill, 0, end - start)


class LosesHiddenStates(Talker):
    """They are gone by the next step, when deferred MTP needs them."""

    def __init__(self, weights, setup):
        super().__init__(weights, setup)
        predict, is_eager = self.predictor, setup.options.mtp == "eager"

        class Predictor:
            codebooks, vocabulary, embed = predict.codebooks, predict.vocabulary, predict.embed

            def __call__(self, hidden, *rest):
                return predict(hidden if is_eager else hidden * 0, *rest)

        self.predictor = Predictor()


class KeepsJobs(Talker):
    def new_input(self, job):
        self.jobs = [*getattr(self, "jobs", ()), job]
        return super().new_input(job)


def check(monkeypatch, talker=Talker, codec=Codec, **options):
    monkeypatch.setattr(native, "find_family", lambda *_: talker)
    monkeypatch.setattr(streaming, "find_family", lambda *_: codec)
    kit.check_family(EXAMPLE / "model", REQUESTS, weights="random", **options)


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        ({"talker": MixesRows}, "batched equals alone"),
        ({"codec": ForgetsItsPast}, "streamed equals whole"),
        ({"talker": MisplacesChunks}, "resumed equals undisturbed"),
        ({"talker": LosesHiddenStates}, "eager equals deferred"),
        ({"talker": KeepsJobs}, "aborts leak nothing"),
    ],
)
def test_the_suite_finds_a_planted_fault_of_each_kind(monkeypatch, fault, failing):
    with pytest.raises(kit.ConformanceError, match=failing) as found:
        check(monkeypatch, **fault)
    assert len(found.value.failures) == 1 + 2 * ("codec" in fault)  # a batch and a resumed stream come in chunks too


def test_the_example_conforms_with_no_code_of_its_own_for_any_of_that(monkeypatch):
    check(monkeypatch)
    check(monkeypatch, overlap=True)


class Continuous(one_codebook.Talker, kit.ContinuousFamily):
    latent_width, end_code, end_threshold = 8, None, 99

    def make_frames(self, hidden, noise):
        return hidden[:, :8].tanh() + noise

    def embed_frames(self, frames):
        return frames @ self.codes.table[:8].float()


class ContinuousCodec(kit.StreamingVocoder):
    """It looks ahead too."""

    latent_width, sample_rate, frame_seconds = 8, 8000, 0.005

    def build(self, weights):
        return [self.transposed(weights / "up", 8, 1, stride=40, taps=2, ahead=20)]


class DrawsItsOwnNoise(Continuous):
    def make_frames(self, hidden, noise):
        return super().make_frames(hidden, torch.randn_like(noise))


class PeeksPastItsChunk(one_codebook.Codec):
    def padded(self, before, after, *shape):
        right = super().padded(before, after, *shape)
        return (lambda x, _: torch.nn.functional.pad(x, (0, 0, before, after))) if after else right


@pytest.mark.parametrize(
    ("talker", "codec", "fault", "failing"),
    [
        (one_codebook.Talker, one_codebook.Codec, {"codec": PeeksPastItsChunk}, "streamed equals whole"),
        (Continuous, ContinuousCodec, {"talker": DrawsItsOwnNoise}, "resumed equals undisturbed"),
    ],
)
def test_the_suite_passes_the_other_shapes_and_finds_their_faults(monkeypatch, talker, codec, fault, failing):
    check(monkeypatch, talker, codec, overlap=True, first_audio=True)
    with pytest.raises(kit.ConformanceError, match=failing):
        check(monkeypatch, **{"talker": talker, "codec": codec} | fault)


@pytest.mark.parametrize("mtp", ["eager", "deferred"])
def test_with_one_codebook_the_frames_are_the_tokens_of_transformers_llama(monkeypatch, mtp):
    one_codebook.install(monkeypatch)
    stage = tts_talker(EXAMPLE / "model", weights="random", mtp=mtp, first_audio=True)
    job = spoken(stage, {"text": "Hello there."}, temperature=0, max_frames=10)
    assert codes(job) == one_codebook.greedy("Hello there.", 10) and len(set(map(str, codes(job)))) > 3
    assert not harness.pieces(job, "first_audio")  # this codec settles no sample from one frame


def without(kind, name):
    """A copy of a family's class that lacks a member, or whose instances never get it."""
    members = {key: value for key, value in vars(kind).items() if key != name and not key.startswith("_abc")}
    members["__setattr__"] = lambda self, key, value: key == name or object.__setattr__(self, key, value)
    return type(kind)(kind.__name__, kind.__bases__, members)


@pytest.mark.parametrize(
    ("part", "kind", "name"),
    [
        *(("talker", Talker, name) for name in ("decoder", "sampling", "frame_seconds", "logits", "predictor")),
        ("talker", one_codebook.Talker, "embed_frames"),
        ("talker", Continuous, "latent_width"),
        ("talker", Continuous, "make_frames"),
        *(("codec", Codec, name) for name in ("build", "codebooks", "codebook_size", "sample_rate", "frame_seconds")),
    ],
)
def test_a_missing_member_is_named_at_start_up(monkeypatch, part, kind, name):
    with pytest.raises(SetupError, match=f"{kind.__name__} lacks .*`{name}`"):
        check(monkeypatch, **{part: without(kind, name)})


def test_an_unknown_type_is_told_how_to_add_one():
    with pytest.raises(SetupError, match=r"'hum', but the talker runs: csm.*entry point of omni_orchestrate\.families"):
        find_family("talker", "m", "hum")


@pytest.mark.slow
def test_the_example_is_installed_and_served(tmp_path, monkeypatch):
    folder, installed = shutil.copytree(EXAMPLE, tmp_path / "hum"), tmp_path / "installed"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", installed, folder], check=True)
    (folder / "hum.py").unlink()
    monkeypatch.setenv("PYTHONPATH", str(installed))
    with Server(tmp_path, folder / "hum.yaml", "--set=stages.talker.quantization=int8") as server:
        body = {"input": "Hello there.", "response_format": "pcm", "sample_rate": 8000, "seed": 1}
        sound = server.http.post("/v1/audio/speech", json=body).raise_for_status().content
    assert len(sound) >= 4 * 320 and len(sound) % 320 == 0 and any(sound)
