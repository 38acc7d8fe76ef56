"""Decodes a recording once, to a seekable temporary file, and detects its voice activity.

MP3, raw AAC and a browser's WebM have no index, so reading each turn from the original would take quadratic time.
"""

import logging
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from emojax.corpora.utterance import Utterance
from emojax.features.audio import AudioError, OppositePhaseError, probe_duration, stream_channels, stream_clip
from emojax.features.audio.crosstalk import VoiceActivity
from emojax.features.audio.decoding import MultichannelBlock
from emojax.features.audio.vad import FRAME_SAMPLES, VoiceActivityDetector
from emojax.progress import format_duration, progress_bar
from emojax.runtime.cancellation import raise_if_cancelled
from emojax.waveform import SAMPLE_RATE, Waveform

log = logging.getLogger("emojax")

MAX_RECORDING_SECONDS = 24 * 3600
MAX_CHANNELS = 16

# Sun's AU format stores floats, and unlike WAV has no size limit.
_AU_HEADER, _AU_UNKNOWN_SIZE, _AU_FLOAT_ENCODING, _AU_DTYPE = struct.Struct(">4s5I8x"), 2**32 - 1, 6, np.dtype(">f4")
_DURATION_TOLERANCE_SECONDS = 0.2  # Lossy encoders pad their input.
_VAD_BLOCK_FRAMES = 250


class RecordingTooLongError(AudioError):
    """The recording exceeds the maximum duration."""


class DecodedRecording(NamedTuple):
    path: Path
    sample_count: int
    channel_count: int

    @property
    def seconds(self) -> float:
        return self.sample_count / SAMPLE_RATE

    def read_blocks(self, block_samples: int) -> Iterator[MultichannelBlock]:
        with self.path.open("rb") as file:
            file.seek(_AU_HEADER.size)
            while content := file.read(block_samples * self.channel_count * _AU_DTYPE.itemsize):
                yield np.frombuffer(content, _AU_DTYPE).astype(np.float32).reshape(-1, self.channel_count)

    def read_mono_samples(self, span: slice) -> Waveform:
        """The recording must have one channel."""
        start, stop, _ = span.indices(self.sample_count)
        offset = _AU_HEADER.size + start * _AU_DTYPE.itemsize
        return np.fromfile(self.path, _AU_DTYPE, stop - start, offset=offset).astype(np.float32)


@contextmanager
def decode_recording(recording: Path, separate_channels: bool, max_seconds: float) -> Iterator[DecodedRecording]:
    """Yields a private temporary copy, downmixed unless `separate_channels`.

    Raises `RecordingTooLongError` past `max_seconds`, and `AudioError` for an unreadable file.
    """
    is_empty = recording.is_file() and not recording.stat().st_size
    if not is_empty:
        _check_duration(recording, probe_duration(recording, max_seconds + _DURATION_TOLERANCE_SECONDS), max_seconds)
    with TemporaryDirectory(prefix="emojax-") as directory:
        path = Path(directory) / "recording.au"
        blocks = () if is_empty else stream_channels(recording) if separate_channels else _stream_mono(recording, None)
        try:
            decoded = _write_au_file(blocks, path, recording, max_seconds)
        except OppositePhaseError:
            log.warning("The channels of %s cancel out when mixed, so only the first is read.", recording.name)
            decoded = _write_au_file(_stream_mono(recording, 0), path, recording, max_seconds)
        yield decoded


def detect_voice_activity(recording: DecodedRecording) -> VoiceActivity:
    shape = recording.channel_count, -(-recording.sample_count // FRAME_SAMPLES)
    activity = VoiceActivity(np.zeros(shape, np.float32), np.zeros(shape, np.float32))
    detectors = [VoiceActivityDetector() for _ in range(recording.channel_count)]
    block_starts = range(0, shape[1], _VAD_BLOCK_FRAMES)
    with progress_bar("Finding speech", len(block_starts)) as advance:
        for start, block in zip(block_starts, recording.read_blocks(_VAD_BLOCK_FRAMES * FRAME_SAMPLES), strict=True):
            for channel, detector in enumerate(detectors):
                index = channel, slice(start, start + _VAD_BLOCK_FRAMES)
                activity.probabilities[index], activity.levels[index] = detector.process_block(block[:, channel])
            advance(1)
            raise_if_cancelled()
    return activity


def _stream_mono(recording: Path, channel: int | None) -> Iterator[MultichannelBlock]:
    return (block[:, None] for block in stream_clip(Utterance(audio=recording, channel=channel)))


def _write_au_file(
    blocks: Iterable[MultichannelBlock], path: Path, recording: Path, max_seconds: float
) -> DecodedRecording:
    sample_count, channel_count = 0, 1
    try:
        with path.open("wb") as file:
            file.seek(_AU_HEADER.size)
            for block in blocks:
                sample_count, channel_count = sample_count + len(block), block.shape[1]
                _check_duration(recording, sample_count / SAMPLE_RATE, max_seconds)  # The header may be wrong.
                if channel_count > MAX_CHANNELS:
                    raise AudioError(f"{recording.name} has {channel_count} channels, and the limit is {MAX_CHANNELS}.")
                file.write(block.astype(_AU_DTYPE).tobytes())
            file.seek(0)
            fields = _AU_HEADER.size, _AU_UNKNOWN_SIZE, _AU_FLOAT_ENCODING, SAMPLE_RATE, channel_count
            file.write(_AU_HEADER.pack(b".snd", *fields))
    except OSError as error:
        hint = "It takes 230 MB per hour and channel: set TMPDIR to a directory with enough free space."
        raise OSError(f"Could not write the decoded recording: {error.strerror}. {hint}") from error
    return DecodedRecording(path, sample_count, channel_count)


def _check_duration(recording: Path, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds + _DURATION_TOLERANCE_SECONDS:
        raise RecordingTooLongError(f"{recording.name} lasts over {format_duration(max_seconds)}, the limit. Split it.")
