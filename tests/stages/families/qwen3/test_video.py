"""Video for Qwen3-Omni: the frames that are read, and tokens and codes against transformers."""

from fractions import Fraction

import numpy as np
import pytest
from support import harness
from support.omni_reference import ask, generate, picture, sound, turn
from support.speech import SMALL, codes, omni_talker, spoken, think_for
from support.tiny_llms import tokens
from support.videos import all_frames, movie, video

from omni_orchestrate.stages import RequestError
from omni_orchestrate.stages.inputs import videos
from omni_orchestrate.stages.inputs.messages import Media
from omni_orchestrate.stages.inputs.videos import Video
from omni_orchestrate.stages.thinker.native import NativeThinker


def opened(data):
    return Video(Media("video", data, None, "part"))


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("matroska", "mpeg4")])
def test_chosen_frames_equal_those_of_a_whole_decode_and_the_rest_are_mostly_skipped(monkeypatch, format, codec):
    data, chosen, decoded = movie(200, 25, format=format, codec=codec), [0, 1, 14, 101, 199], []
    expected, given = all_frames(data), opened(data)
    decode = videos._decoded
    monkeypatch.setattr(videos, "_decoded", lambda *each: (decoded.append(1) or frame for frame in decode(*each)))
    assert (given.count, given.rate, given.has_sound) == (200, 25, False)
    np.testing.assert_array_equal(list(given.frames(chosen)), expected[chosen])
    assert len(decoded) < 40


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: movie(1, 5), "fewer than two frames"),
        (lambda: movie(31, Fraction(1, 20)), "too long"),
        (lambda: movie(2, 5, (2400, 4096), codec="mjpeg"), "may have 9,437,184 pixels"),
        (lambda: movie(9, 5)[:-300], "cut off"),
        (lambda: movie(3, 5, format="matroska", codec="ffv1"), "encoded with ffv1"),
        (lambda: b"#EXTM3U\nhttp://127.0.0.1/a.ts\n", "no known format"),
    ],
)
def test_a_video_that_cannot_be_used_says_why(make, cause):
    with pytest.raises(RequestError, match=f"`part` .*{cause}"):
        opened(make())


@pytest.fixture(scope="module")
def stages(omni_checkpoint):
    return harness.build(NativeThinker, omni_checkpoint, **SMALL), omni_talker(omni_checkpoint)


SEEN = {  # neither has exactly two frames a second, so their positions are not whole numbers
    "silent": lambda: [video(movie(17, 7)), "What moves?"],
    "with sound": lambda: [video(movie(23, 7, seconds_of_sound=3.1)), "So?"],
    "with less sound, among others": lambda: [sound(0.5), video(movie(11, 5, (96, 64), 0.7)), picture(64, 64)],
}


@pytest.mark.parametrize(("name", "hears"), [*((name, True) for name in SEEN), ("with sound", False)])
def test_tokens_and_codes_equal_transformers(omni_checkpoint, stages, name, hears):
    (thinker, talker), request = stages, ask(turn("user", *SEEN[name]()), max_frames=4)
    expected = generate(omni_checkpoint, request, hears_videos=hears and name != "silent")
    harness.run(thinker, thought := think_for(thinker, talker, request, use_audio_in_video=hears))
    assert tokens(thought) == expected.tokens
    assert (harness.whole(thought, "tokens").prompt.positions % 1).any()
    assert codes(spoken(talker, request, thought)) == expected.codes


def test_a_video_past_the_context_is_refused_after_one_frame(stages, monkeypatch):
    decoded, decode = [], videos._decoded
    monkeypatch.setattr(videos, "_decoded", lambda *each: (decoded.append(1) or frame for frame in decode(*each)))
    with pytest.raises(RequestError, match="the prompt takes"):
        think_for(*stages, ask(turn("user", video(movie(60, 2)))))
    assert len(decoded) == 1
