"""A sound of any format, rate and layout becomes the same mono samples, within the limits."""

import struct
import tracemalloc

import numpy as np
import pytest
from support.media import LEVEL, RATE, SOUNDS, assert_is_the_tone, encode, hear, refusal, sound, tone, wav

from omni_orchestrate.stages.inputs import containers


@pytest.mark.parametrize("kind", SOUNDS)
def test_every_format_gives_the_tone(kind):
    assert_is_the_tone(hear(sound(kind), kind.partition("-")[0]))


@pytest.mark.parametrize("rate", [8_000, 22_050, 44_100])
def test_each_version_of_mp3_gives_the_tone(rate):
    assert_is_the_tone(hear(encode("mp3", rate)))


def test_plain_wav_is_bit_equal():
    samples = np.random.default_rng(0).permutation(np.arange(-32768, 32768)).astype("<i2")
    np.testing.assert_array_equal(hear(wav(samples.tobytes())), (samples / 32768).astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("rate", "width", "channels"),
    [(8_000, 1, 1), (11_025, 2, 2), (44_101, 3, 3), (96_000, 4, 6), (384_000, 2, 8), (16_000, 2, 32)],
)
def test_any_rate_width_and_channel_count_is_averaged(rate, width, channels):
    values = np.zeros((rate, channels), "<i4")
    values[:, channels // 2] = tone(rate) * 2**31  # of six, this is the low-frequency one that a downmix drops
    top = values.view(np.uint8).reshape(-1, 4)[:, 4 - width :]
    frames = (top ^ 0x80 if width == 1 else top).tobytes()
    assert_is_the_tone(hear(wav(frames, rate, width, channels)), LEVEL / channels, slack=0)


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.7), (0, 1, -1, 1), (1, 1, -1, -1)])
def test_an_inverted_channel_cancels_nothing(gains):
    samples = np.random.default_rng(0).integers(-9000, 9000, 5 * RATE)
    frames = np.outer(samples, gains).astype("<i2").tobytes()
    expected = samples / 32768 * np.abs(gains).mean()
    np.testing.assert_allclose(hear(wav(frames, RATE, 2, len(gains))), expected, atol=1 / 32768)


def test_unrelated_channels_are_only_averaged():
    values = np.random.default_rng(0).integers(-900, 900, (5 * RATE, 2)) + np.array([5000, -5000])  # opposite offsets
    np.testing.assert_array_equal(hear(wav(values.astype("<i2").tobytes(), RATE, 2, 2)), values.mean(axis=1) / 32768)


def test_pitch_above_the_new_rate_is_removed_and_not_folded():
    high = 16_000 * np.sin(2 * np.pi * 12_000 * np.arange(48_000) / 48_000)
    assert np.abs(hear(wav(high.astype("<i2").tobytes(), 48_000))[100:-100]).max() < 1e-3


@pytest.mark.parametrize("kind", ["mp3", ("mp4", "aac", ()), "flac"])
def test_cover_art_is_not_video(kind):
    data = encode(kind, picture="png", cover=True)
    assert b"\x89PNG" in data
    assert_is_the_tone(hear(data))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_samples_must_be_finite(value):
    assert "not finite" in refusal(hear, encode("wav-float", samples=np.array([0, value] * 500)))


def test_float_samples_are_clipped_to_full_scale():
    assert hear(encode("wav-float", RATE, samples=np.array([3e38, -2, 0.25]))).tolist() == [1, -1, 0.25]


@pytest.mark.parametrize("scale", [8, 2**15, 2**31])
def test_floats_on_another_scale_are_turned_down_and_not_clipped(scale):
    tone = np.sin(np.arange(RATE) / 7)
    np.testing.assert_allclose(hear(encode("wav-float", RATE, samples=scale * tone)), tone, atol=1e-3)


def test_other_codec_in_a_known_container_is_named():
    assert "encoded with ac3" in refusal(hear, encode(("mp4", "ac3", ()), 48_000))


def test_odd_rates_and_channel_counts_are_refused():
    assert "1 Hz, which must be from 4,000 to 384,000" in refusal(hear, wav(bytes(200), rate=1))
    assert "33 channels" in refusal(hear, wav(bytes(6600), channels=33))


def test_longest_sound_is_taken_and_a_longer_one_is_not():
    assert len(hear(wav(b"\x80" * 4000 * 600, 4000, 1))) == 600 * RATE
    assert "at most 600 s" in refusal(hear, wav(b"\x80" * 4000 * 601, 4000, 1))


def test_header_that_understates_the_length_cannot_take_memory(monkeypatch):
    data = bytearray(encode("flac", RATE, samples=np.zeros(120 * RATE)))
    data[22:26] = struct.pack(">I", 100)
    monkeypatch.setattr(containers, "LONGEST_SOUND", 2)
    tracemalloc.start()
    try:
        assert "too long" in refusal(hear, data)
        assert tracemalloc.get_traced_memory()[1] < 20 * RATE * 4
    finally:
        tracemalloc.stop()
