"""Reads the frames of a request's video, with FFmpeg. It decodes those asked for, and what they depend on."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence

import av
import numpy as np
from av.container import InputContainer

from ..payloads import Array
from .containers import LONGEST_SOUND, Limits, moving_pictures, open_container
from .file_bytes import BadFile, FileBytes
from .formats import VIDEOS, blame_field, identify
from .messages import Media

MOST_PIXELS = 4096 * 2304  # of a frame

_DECODERS = ("h264", "hevc", "vp8", "vp9", "av1", "libdav1d", "mpeg4", "mjpeg")


class Video:
    """A video file. The constructor reads its index, and decodes nothing."""

    def __init__(self, media: Media) -> None:
        self._media = media
        with self._open() as (file, stream):
            self.has_sound = bool(file.streams.audio)
            times, self._keyframes = [], []
            for count, packet in enumerate(file.demux(stream)):
                Limits.of_sound().check_packets(count)
                if packet.pts is not None and packet.size and not packet.is_discard:
                    times.append(packet.pts)
                    self._keyframes += [packet.pts] * packet.is_keyframe
            self._times, self.count = sorted(times), len(times)
            if self.count < 2 or not stream.time_base or self._times[0] == self._times[-1]:
                raise BadFile("has fewer than two frames: send a still as `image_url`")
            # A live recording states no rate, and gives its frames no duration.
            span = (self._times[-1] - self._times[0]) * stream.time_base
            measured, stated = (self.count - 1) / span, stream.average_rate or 0
            self.rate = float(stated if abs(stated - measured) < measured / 100 else measured)
            if self.count / self.rate > LONGEST_SOUND + 1:
                raise BadFile(f"is too long: a video may last at most {LONGEST_SOUND} s")

    def frames(self, indices: Sequence[int]) -> Iterator[Array]:
        """Yields [height, width, 3] in RGB, upright. `indices` must rise."""
        with self._open() as (file, stream):
            decoded, reached, keyframes = _decoded(file, stream), self._times[0], sorted(self._keyframes)
            for time in (self._times[index] for index in indices):
                if (at := bisect.bisect(keyframes, time)) and keyframes[at - 1] > reached:
                    file.seek(keyframes[at - 1], stream=stream)
                    decoded = _decoded(file, stream)
                if (frame := next((frame for frame in decoded if (frame.pts or 0) >= time), None)) is None:
                    raise BadFile("is damaged or cut off: it lacks a frame that its index names")
                reached = time
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        with blame_field(self._media, ("MP4", "MOV", "WebM", "MKV")):
            data = FileBytes.of(self._media.data)
            with open_container(data, identify(data, None, VIDEOS), Limits.of_sound()) as file:
                yield file, _picture_stream(file)


def _decoded(file: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    return file.decode(stream)


def _picture_stream(file: InputContainer) -> av.VideoStream:
    if (stream := moving_pictures(file)) is None:
        raise BadFile("has no pictures: send a sound as `input_audio`")
    codec: av.VideoCodecContext | None = stream.codec_context
    if codec is None or codec.name not in _DECODERS:
        found = codec.name if codec else "an unknown codec"
        raise BadFile(f"is encoded with {found}, not with H.264, H.265, VP8, VP9, AV1, MPEG-4 or MJPEG")
    if codec.width * codec.height > MOST_PIXELS:
        raise BadFile(f"has frames of {codec.width} x {codec.height}, and may have {MOST_PIXELS:,} pixels in each")
    codec.thread_count, codec.options = 1, {"max_pixels": str(MOST_PIXELS * 11 // 10)}  # for a header that lies
    return stream
