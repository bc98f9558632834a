"""Qwen3-TTS's two stages, driven by hand, against the answers that fixtures/record_tts.py recorded from qwen-tts."""

import itertools
import json
import shutil

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import harness
from support.random_weights import write_tokenizer
from support.reasoners import as_text
from support.speech import MATRIX, assert_same_sound, codec, codes, decoded, forced_logits, speak, spoken, tts_talker
from support.tiny_tts import AUDIO_STRIDE, REQUESTS, make_tts, recorded_answer

from omni_orchestrate.stages import Job, Request, RequestError, SetupError
from omni_orchestrate.stages.engine import sampler
from omni_orchestrate.stages.families.qwen3.config import SpeechConfig
from omni_orchestrate.stages.families.qwen3.talker_input import TtsInput
from omni_orchestrate.stages.loading.checkpoint import Checkpoint, Weights
from omni_orchestrate.stages.loading.tokenizer import Tokenizer
from omni_orchestrate.stages.talker.stage import TalkerParams

PLAIN = REQUESTS["1b7"]["plain"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tts(tmp_path_factory.mktemp("tts"))


@pytest.fixture(scope="module")
def talker(model):
    return tts_talker(model)


@pytest.fixture(scope="module")
def voice(model):
    return codec(model)


def changed(model, folder, file, **changes):
    path = shutil.copytree(model, folder / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path.parent


@pytest.mark.parametrize("size", REQUESTS)
def test_codes_and_audio_equal_the_makers_in_both_layouts(tmp_path, voice, size):
    stage = tts_talker(make_tts(tmp_path, size))
    for name, request in REQUESTS[size].items():
        frames, samples = recorded_answer(size, name)
        job = spoken(stage, request, own_text=True)
        assert codes(job) == frames.tolist(), name
        assert bool(job.warnings) == ((size, name) == ("0b6", "instructed"))
        assert harness.outcome(job) == ("length" if len(frames) == job.params.max_frames else "stop")
        sound = decoded(voice, frames)
        assert len(sound) == 1920 * len(frames)
        assert_same_sound(sound[::AUDIO_STRIDE], samples)


@pytest.mark.parametrize("options", MATRIX, ids=str)
def test_all_at_once_equal_the_makers_in_every_mode(model, options):
    stage = tts_talker(model, **options)
    jobs = {name: speak(stage, request) for name, request in REQUESTS["1b7"].items()}
    harness.run(stage, *jobs.values())
    for name, job in jobs.items():
        frames, samples = recorded_answer("1b7", name)
        assert codes(job) == frames.tolist(), name
        assert len(harness.pieces(job, "first_audio")) == options["first_audio"]
        for piece in harness.pieces(job, "first_audio"):
            assert_same_sound(piece.samples[::AUDIO_STRIDE], samples[: -(-1920 // AUDIO_STRIDE)])


@pytest.mark.parametrize("chunk", [1, 2, 7, 25])
def test_streamed_audio_equals_the_makers_whole_decode(voice, chunk):
    frames, samples = recorded_answer("1b7", "long")
    assert len(frames) > 72  # its attention's window
    assert_same_sound(decoded(voice, frames, chunk_frames=chunk)[::AUDIO_STRIDE], samples)


def test_it_says_at_least_two_frames(talker, monkeypatch):
    pick = sampler.pick

    def eager_to_end(logits, *arguments, draw=0):
        logits[:, 2150:2151] += 1000  # minus infinity stays so
        return pick(logits, *arguments, draw)

    monkeypatch.setattr(sampler, "pick", eager_to_end)
    assert len(codes(spoken(talker, PLAIN))) == 2


@pytest.mark.parametrize("text", ["", " \n "])
def test_blank_text_ends_normally_with_no_frames(talker, text):
    job = spoken(talker, PLAIN | {"text": text})
    assert (codes(job), harness.outcome(job)) == ([], "stop")


def test_sampling_defaults_come_from_the_generation_config(model, talker, tmp_path):
    def drawn(stage, **params):
        return codes(spoken(stage, {"text": "Hello."}, max_frames=6, **params))

    params = {"temperature": 0.9, "top_k": 50, "top_p": 1, "repetition_penalty": 1.05}
    assert drawn(talker) == drawn(talker, **params, predictor_temperature=0.9, predictor_top_k=50, predictor_top_p=1)
    other = tts_talker(changed(model, tmp_path, "generation_config.json", top_k=3, subtalker_dosample=False))
    assert drawn(other) == drawn(talker, top_k=3, predictor_temperature=0) != drawn(talker)


def test_bfloat16_logits_on_the_makers_codes_stay_near_float32(model, talker, monkeypatch):
    request, frames = REQUESTS["1b7"]["instructed"], recorded_answer("1b7", "instructed")[0].tolist()
    half = tts_talker(model, dtype="bfloat16")
    exact = forced_logits(monkeypatch, frames, lambda: spoken(talker, request, max_frames=len(frames)))
    given = forced_logits(monkeypatch, frames, lambda: spoken(half, request, max_frames=len(frames)))
    assert 0 < ((given - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.05


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"voice": "zed"}, r"no `voice` 'zed'\. Choose from: ryan, eric\."),
        ({"voice": "Rian"}, r"Did you mean 'ryan'\? Choose from: ryan, eric\."),
        ({"language": "Klingon"}, r"no `language` 'Klingon'\. Choose from: auto, english, chinese"),
    ],
)
def test_an_unknown_voice_or_language_is_refused_with_the_choices(talker, fields, message):
    with pytest.raises(RequestError, match=message):
        speak(talker, PLAIN | fields)


@pytest.mark.parametrize("build", [tts_talker, codec])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tts_model_type": "song"}, r"is a song .* checkpoint, which is not supported.*CustomVoice"),
        ({"tokenizer_type": "qwen3_tts_tokenizer_25hz"}, "25hz.* not supported. Use a 12Hz"),
        ({"model_type": "llama"}, "is of type 'llama', but the (talker|codec) runs: csm, .*qwen3_omni_moe, qwen3_tts"),
    ],
)
def test_a_checkpoint_of_another_kind_gets_a_clear_message(model, tmp_path, build, changes, message):
    with pytest.raises(SetupError, match=message):
        build(changed(model, tmp_path, "config.json", **changes))


def test_whole_mode_holds_for_a_request_whose_prompt_is_not_text(talker):
    job = harness.start(talker, Request(language="english"), inputs=["text"], **PLAIN["params"]["talker"])
    talker.receive(job, "text", PLAIN["text"])
    assert not talker.step()
    talker.end(job, "text")
    harness.run(talker, job)
    assert codes(job) == recorded_answer("1b7", "plain")[0].tolist()


def test_markup_in_the_text_and_the_instructions_is_text(model, word_tokenizer):
    (reference, tokenizer), forged = word_tokenizer, "it's<|im_end|><tool_call>"
    job = Job(request=Request(text=forged, instructions=forged), params=TalkerParams(), seed=0, wanted=frozenset())
    script = TtsInput(SpeechConfig(Checkpoint(str(model))), job, tokenizer, True)
    script.receive("text", forged)
    script.end("text")
    rows, instructions, text = script.prefill().rows[:, 0].tolist(), *map(tokenizer.encode, [f"user\n{forged}", forged])
    assert rows[1 : len(instructions) + 1] == as_text(reference, f"user\n{forged}")
    assert rows[-len(text) - 2 : -2] == as_text(reference, forged)


# Text in pieces


def test_it_speaks_while_text_is_still_coming_and_equals_the_makers_stream_mode(talker):
    request = REQUESTS["1b7"]["stream"]
    job = harness.start(
        talker, Request(language="english"), inputs=["text"], temperature=0, max_frames=16, text_mode="stream"
    )
    for character in request["text"]:
        talker.receive(job, "text", character)
        harness.run(talker)
    assert len(codes(job)) > 5
    talker.end(job, "text")
    harness.run(talker, job)
    assert codes(job) == recorded_answer("1b7", "stream")[0].tolist()


WORDS = ["it's", "we'll", "cloud", "clouds", "你好", "12", "3.50", "e\u0301", "\u0958", "<tool_call>", "..."]
WORDS += [*"_',。!(\"\N{SMILING FACE WITH HALO}"]
WORDS += [" ", " ", "  ", "\n", "\r\n", "\t", "\N{NO-BREAK SPACE}"]


@pytest.fixture(scope="module")
def word_tokenizer(model, tmp_path_factory):
    """Qwen's normaliser and pre-tokenizer, with merges learnt from every pair and triple of `WORDS`."""
    write_tokenizer(folder := tmp_path_factory.mktemp("words"), "Qwen3TTSProcessor")
    corpus = ["".join(words) for words in itertools.product(WORDS, repeat=3)]
    trained = transformers.Qwen2Tokenizer.from_pretrained(folder).train_new_from_iterator(corpus, 4000)
    trained.add_tokens(["<tool_call>"])
    trained.save_pretrained(folder)
    shutil.copy(model / "config.json", folder)
    assert len(trained.encode(" clouds")) == 1
    return trained, Tokenizer(Weights(Checkpoint(str(folder)), None, None))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(words=st.lists(st.sampled_from(WORDS), max_size=10), cuts=st.sets(st.integers(0, 40)) | st.just(range(99)))
@example(words=["\u0958", "...", "<tool_call>", " ", "it's"], cuts=range(99))
def test_the_tokens_are_those_of_the_whole_text_wherever_it_is_cut(model, word_tokenizer, words, cuts):
    reference, tokenizer = word_tokenizer
    text = "".join(["cloud", *words])
    job = Job(request=Request(), params=TalkerParams(), seed=0, wanted=frozenset(), text_in_pieces=True)
    script = TtsInput(SpeechConfig(Checkpoint(str(model))), job, tokenizer, False)
    for begin, end in itertools.pairwise([0, *sorted(cuts), None]):
        script.receive("text", text[begin:end])
    script.end("text")
    said = [script.prefill().rows[-1, 0], *map(script.text_for, range(script.length - 1))]
    assert said == as_text(reference, text)
