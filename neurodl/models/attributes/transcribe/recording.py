"""Decodes the audio of a media file to 16 kHz mono samples, with PyAV."""

import hashlib
import stat
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np

from neurodl.errors import DataError
from neurodl.foreign.signatures import CallSite
from neurodl.values.tensor import Tensor

MAX_HOURS = 4
SAMPLE_RATE = 16_000
# The tags between two concatenated MP3 files form an invalid packet. A longer gap could contain a word.
_MAX_GAP_SECONDS = 0.1
_MAX_SKIPPED_FRACTION = 0.05


class Recording(Tensor):
    """A lazily decoded tensor of audio samples, whose digest is that of the file's bytes."""

    def __init__(self, call_site: CallSite, name: str) -> None:
        self._path, self._name = call_site.run.policy.find_input(name, call_site.directory), name
        self.digest = self._compute_digest()

    def _compute_digest(self) -> bytes:
        try:
            if not stat.S_ISREG(self._path.stat().st_mode):
                raise OSError("it is not a file")
            with self._path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise DataError(f"cannot read {self._name!r}: {error.strerror or error}") from None

    def to_portable(self) -> Tensor:
        samples = Tensor(self.array)
        samples.digest = self.digest
        return samples

    @property
    def array(self) -> np.ndarray:
        import av

        try:
            # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
            with self._path.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as media:
                samples = _decode_samples(media)
        except (av.FFmpegError, OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise DataError(f"cannot read the audio of {self._name!r}: {reason}") from None
        if self._compute_digest() != self.digest:
            raise DataError(f"{self._name!r} has changed since it was first read")
        return samples


def _decode_samples(media: Any) -> np.ndarray:
    import av

    if not media.streams.audio:
        raise ValueError("it has no audio stream")
    chunks, sample_count = [np.zeros(0, dtype=np.float32)], 0
    # A resampler accepts one frame format, and a stream may change its format partway through.
    all_frames = map(_mix_unlabeled_channels, _iter_frames(media))
    for _, frames in groupby(all_frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        for frame in chain(frames, [None]):
            for resampled in resampler.resample(frame):
                chunks.append(resampled.to_ndarray()[0])
                sample_count += resampled.samples
            if sample_count > MAX_HOURS * 3600 * SAMPLE_RATE:
                raise ValueError(f"it is over the limit of {MAX_HOURS} hours")
    return np.concatenate(chunks)


def _mix_unlabeled_channels(frame: Any) -> Any:
    """Average channels that have no layout. FFmpeg would guess one, and then drop the subwoofer channel or fail."""
    import av

    channel_count = frame.layout.nb_channels
    if channel_count <= 2 or not frame.layout.name.endswith(" channels"):
        return frame
    [interleaved] = av.AudioResampler("flt").resample(frame)
    samples = interleaved.to_ndarray().reshape(1, -1, channel_count).mean(axis=2)
    mixed = av.AudioFrame.from_ndarray(samples, format="flt", layout="mono")
    mixed.sample_rate = frame.sample_rate
    return mixed


def _iter_frames(media: Any) -> Iterator[Any]:
    import av

    packet_count = skipped_count = 0
    gap_seconds = 0.0
    for packet in media.demux(audio=0):
        packet_count += 1
        try:
            yield from packet.decode()
            gap_seconds = 0.0
        except av.InvalidDataError:
            skipped_count += 1
            gap_seconds += (packet.duration or 0) * packet.time_base
            if gap_seconds > _MAX_GAP_SECONDS:
                raise ValueError(f"it is damaged at {float((packet.pts or 0) * packet.time_base):.1f} s") from None
    if skipped_count > _MAX_SKIPPED_FRACTION * packet_count:
        raise ValueError(f"{skipped_count:,} of its {packet_count:,} packets are damaged")
