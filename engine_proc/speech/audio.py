"""Decodes an audio file with FFmpeg's libraries, a piece at a time. It needs the `speech` extra."""

import io
from collections.abc import Iterator

import av
import numpy as np

from engine_proc.protocol import RequestError

MAX_SECONDS = 4 * 3600
_RATES = range(4000, 384_001)
_OPTIONS = {
    # Other formats include playlists, which would have FFmpeg open files and URLs.
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,mov,ogg,matroska,flac,amr,mpeg",
    # These are for probing, which would otherwise decode a video's frames too.
    "codec_whitelist": "mp3float,aac,flac,vorbis,opus",
}
_WITHOUT_HEADER = ("mp3", "aac", "amr", "mpeg")
_LEAST_PART = 0.95  # at least this fraction of a file's stated length must be decodable
# This many bad packets are tolerated, plus one in a hundred. Many playable files have a few.
_BAD_PACKETS = 2


def samples(file: bytes, rate: int) -> Iterator[np.ndarray]:
    """Yields the first audio track as mono float32 at `rate`. Raises `RequestError`."""
    count = 0
    try:
        with av.open(
            io.BytesIO(file), "r", options=_OPTIONS, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio:
                raise _refusal("has no audio track")
            _check_length(stated := _stated_seconds(container))
            resampler = av.AudioResampler("s16", "mono", rate)
            for frame in _frames(container):
                for piece in resampler.resample(frame):
                    count += piece.samples
                    _check_length(count / rate)
                    yield piece.to_ndarray()[0] / np.float32(1 << 15)
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise _refusal(f"is not audio in wav, mp3, m4a, mp4, ogg, webm or flac ({cause})") from None
    if not count:
        raise _refusal("has no samples")
    if count / rate < _LEAST_PART * stated - 1:  # FFmpeg passes over what it cannot parse
        raise _refusal(
            f"is damaged: only {count / rate:.0f} of its {stated:.0f} seconds can be read"
        )


def _stated_seconds(container: av.container.InputContainer) -> float:
    """Returns 0 where FFmpeg could only guess, or knows only the length of another track."""
    track = container.streams.audio[0]
    if container.format.name in _WITHOUT_HEADER:
        return 0
    if track.duration and track.time_base:
        return float(track.duration * track.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame | None]:
    """Yields the decoded frames, and then None, which flushes the resampler."""
    packets = bad = 0
    for packet in container.demux(container.streams.audio[0]):
        packets += 1
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            bad += 1
            continue
        for frame in frames:
            if frame.sample_rate not in _RATES:
                raise _refusal(f"has {frame.sample_rate} samples a second, which is not speech")
            yield frame
    if bad > _BAD_PACKETS + packets // 100:
        raise _refusal(f"is damaged: {bad} of its {packets} packets cannot be decoded")
    yield None


def _check_length(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise _refusal(f"is longer than {MAX_SECONDS // 3600} hours, which is the limit. Split it")


def _refusal(cause: str) -> RequestError:
    return RequestError(f"The file {cause}.", code="invalid_audio", param="file")
