"""Calls assembled from the bundled synthetic speech."""

from functools import cache

import av
import numpy as np

from emojax.corpora import Utterance
from emojax.features.audio import SAMPLE_RATE, read_clip, stream_channels
from emojax.paths import get_bundled_path


@cache
def load_phrase(index):
    name = ("d002-06", "d003-10")[index % 2]
    clip = read_clip(Utterance(audio=get_bundled_path("data/speech_sample") / "clips" / f"{name}.opus"))
    loud_indices = np.flatnonzero(abs(clip) > abs(clip).max() / 30)
    return clip[loud_indices[0] : loud_indices[-1]] * (0.4 / abs(clip).max())


def synthesise_call(starts, seconds=10, first_phrase=0):
    """Returns the samples, and the start and end of each phrase."""
    samples, times = np.zeros(seconds * SAMPLE_RATE, np.float32), []
    for index, start in enumerate(starts, first_phrase):
        clip, offset = load_phrase(index), int(start * SAMPLE_RATE)
        samples[offset : offset + len(clip)] = clip
        times.append((start, start + len(clip) / SAMPLE_RATE))
    return samples, times


@cache
def load_sample_call_turns():
    """The nine turns of the sample call, whose two voices alternate, each on its own channel."""
    channels = np.concatenate([*stream_channels(get_bundled_path("data/sample") / "call.opus")])
    samples = channels.sum(axis=1)
    loud_indices = np.flatnonzero(abs(samples) > abs(samples).max() / 50)
    groups = np.split(loud_indices, np.flatnonzero(np.diff(abs(channels[loud_indices]).argmax(axis=1))) + 1)
    assert len(groups) == 9
    return [samples[group[0] : group[-1]] for group in groups]


def construct_fast_call(turn_indices, gap_seconds=0.2):
    """Returns the samples, and the start and end of each turn. Even and odd indices have different voices."""
    clips, gap = [load_sample_call_turns()[index] for index in turn_indices], int(gap_seconds * SAMPLE_RATE)
    lengths = np.array([len(clip) for clip in clips])
    stops = np.cumsum(lengths + gap) - gap
    return np.concatenate([np.pad(clip, (0, gap)) for clip in clips]), np.c_[stops - lengths, stops] / SAMPLE_RATE


def write_recording(path, *channels, codec="pcm_s16le", **options):
    layout = ("mono", "stereo")[len(channels) - 1]
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, SAMPLE_RATE, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(channels, np.float32), format="fltp", layout=layout)
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
