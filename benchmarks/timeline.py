"""Timelines of long recordings that are assembled from a model's held-out RAVDESS clips.

    python -m benchmarks.timeline --run=RUN [--measure accuracy speed memory formats]

RUN is a run of configs/speech.py:ravdess. Its test clips are joined in random order, with random gaps that bring them
to 30 minutes. A clip is found if exactly one turn overlaps its speech, and that turn covers 80% of it and no other
clip's speech. A clip that is missed, split or merged counts as a wrong prediction.
"""

import argparse
import csv
import time
import wave
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import av
import numpy as np
from scipy.signal import lfilter

import emojax
from benchmarks.memory import run_in_new_process
from benchmarks.processes import measure_process
from benchmarks.tables import print_header, print_row
from emojax.corpora import Utterance, read_corpus
from emojax.features.audio import SAMPLE_RATE, read_clip, stream_clip
from emojax.inference.timeline import Timeline
from emojax.inference.timeline.recording import MAX_RECORDING_SECONDS, decode_recording

CALL_SECONDS = 30 * 60
MIN_GAP_SECONDS = 0.3
NOISE_DECIBELS = 20
"""Below the median clip's speech. The quietest clips are then about as loud as the noise."""
SPEECH_DECIBELS = 25
"""A clip's speech spans the 20 ms frames within this many decibels of its loudest 100 ms."""
FRAME_SAMPLES = SAMPLE_RATE // 50
CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "m4a": "aac", "opus": "libopus", "webm": "libopus"}


class AssembledCall(NamedTuple):
    samples: np.ndarray
    clips: list[Utterance]
    """In spoken order, each with its span in the call."""
    speech: np.ndarray
    """The start and end of each clip's speech."""
    loudness: float


def read_test_turns(run: Path) -> list[Utterance]:
    with (run / "predictions.csv").open(encoding="utf-8") as file:
        ids = {row["id"] for row in csv.DictReader(file)}
    return [turn for turn in read_corpus("ravdess").turns if turn.id in ids]


def assemble_call(turns: Sequence[Utterance], random: np.random.Generator) -> AssembledCall:
    turns = [turns[index] for index in random.permutation(len(turns))]
    clips = [read_clip(turn) for turn in turns]
    spare_seconds = CALL_SECONDS - sum(map(len, clips)) / SAMPLE_RATE - MIN_GAP_SECONDS * (len(clips) + 1)
    gaps = (MIN_GAP_SECONDS + spare_seconds * random.dirichlet(np.ones(len(clips) + 1))) * SAMPLE_RATE
    samples, position = np.zeros(CALL_SECONDS * SAMPLE_RATE, np.float32), 0
    timed_clips, speech, powers = [], [], []
    for turn, clip, gap in zip(turns, clips, gaps.astype(int), strict=False):
        position += gap
        samples[position : position + len(clip)] = clip
        power = clip[: len(clip) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES).var(axis=1)
        first, last = np.flatnonzero(power >= np.sort(power)[-5] * 10 ** (-SPEECH_DECIBELS / 10))[[0, -1]]
        speech.append([position + first * FRAME_SAMPLES, position + (last + 1) * FRAME_SAMPLES])
        powers.append(power[first : last + 1].mean())
        timed_clips.append(
            Utterance(label=turn.label, start=position / SAMPLE_RATE, end=(position + len(clip)) / SAMPLE_RATE)
        )
        position += len(clip)
    return AssembledCall(samples, timed_clips, np.array(speech) / SAMPLE_RATE, float(np.sqrt(np.median(powers))))


def add_noise(samples: np.ndarray, loudness: float, random: np.random.Generator) -> np.ndarray:
    """Add stationary low-pass noise."""
    noise = lfilter([1], [1, -0.9], random.standard_normal(len(samples), np.float32))
    return samples + noise * (loudness * 10 ** (-NOISE_DECIBELS / 20) / noise.std())


def write_wav(path: Path, parts: Iterable[np.ndarray]) -> Path:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for part in parts:
            file.writeframes((part.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    return path


def match_labels(call: AssembledCall, timeline: Timeline) -> tuple[list[str | None], int]:
    """The label of each clip that was found, and the number of turns that hold no clip's speech."""
    starts, ends = np.array([(turn.start, turn.end) for turn in timeline.turns]).T
    overlaps = (np.minimum(call.speech[:, 1:], ends) - np.maximum(call.speech[:, :1], starts)).clip(0)
    clips_in_turn, best = (overlaps > 0).sum(axis=0), overlaps.argmax(axis=1)
    covered = overlaps.max(axis=1) >= 0.8 * np.diff(call.speech)[:, 0]
    matched = covered & ((overlaps > 0).sum(axis=1) == 1) & (clips_in_turn[best] == 1)
    labels = [
        timeline.turns[turn].label if is_matched else None for turn, is_matched in zip(best, matched, strict=True)
    ]
    return labels, int((clips_in_turn == 0).sum())


def format_uwa(turns: Sequence[Utterance], predicted: Sequence[str | None]) -> str:
    true_ids = np.array([turn.label for turn in turns])
    is_correct = true_ids == np.array(predicted)
    return f"{100 * np.mean([is_correct[true_ids == label].mean() for label in set(true_ids)]):.1f}"


def measure_accuracy(run: Path, call: AssembledCall, scratch_directory: Path) -> None:
    model = emojax.load(run)
    print_header("recording", "clips found", "extra turns", "UWA, timeline", "UWA, clip by clip")
    noisy_samples = add_noise(call.samples, call.loudness, np.random.default_rng(1))
    for name, samples in (("clean", call.samples), ("with noise", noisy_samples)):
        path = write_wav(scratch_directory / "scored.wav", [samples])
        labels, extra = match_labels(call, model.timeline(path))
        clip_predictions = model.predict_many(
            [Utterance(audio=path, start=clip.start, end=clip.end)] for clip in call.clips
        )
        matched = sum(label is not None for label in labels)
        summary = f"{matched} of {len(labels)} ({matched / len(labels):.1%})"
        print_row(
            name,
            summary,
            extra,
            format_uwa(call.clips, labels),
            format_uwa(call.clips, [prediction.label for (prediction,) in clip_predictions]),
        )


def measure_speed(run: Path, call: AssembledCall, scratch_directory: Path) -> None:
    """The whole command, with start-up."""
    path, output = write_wav(scratch_directory / "timed.wav", [call.samples]), scratch_directory / "timed.csv"
    seconds = measure_process(
        "-m", "emojax.predict", f"--model={run}", "--timeline", path, f"--output={output}"
    ).seconds
    print_header("seconds for 30 minutes", "times real time")
    print_row(f"{seconds:.0f}", f"{CALL_SECONDS / seconds:.0f}")


def count_turns(run: Path, recording: Path) -> int:
    return len(emojax.load(run).timeline(recording).turns)


def measure_memory(run: Path, call: AssembledCall, scratch_directory: Path) -> None:
    """Each copy in the longer recording starts a little later, so that its turns are cut differently."""
    print_header("minutes", "turns", "peak memory, MB")
    for copies in (1, 6):
        path = write_wav(scratch_directory / "long.wav", (np.roll(call.samples, 77 * copy) for copy in range(copies)))
        turns, peak = run_in_new_process(partial(count_turns, run, path))
        print_row(30 * copies, f"{turns:,}", f"{peak / 1e6:,.0f}")


def encode_recording(source: Path, path: Path, copies: int) -> Path:
    """WebM is written as a browser writes it, with no index and no duration."""
    options = {"live": "1"} if path.suffix == ".webm" else {}
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(CODECS[path.suffix[1:]], SAMPLE_RATE, {"compression_level": "0"}, layout="mono")
        for frame in chain(read_frames(source, copies), [None]):
            container.mux(stream.encode(frame))
    return path


def read_frames(source: Path, copies: int) -> Iterator[av.AudioFrame]:
    for block in chain.from_iterable(map(stream_clip, repeat(Utterance(audio=source), copies))):
        frame = av.AudioFrame.from_ndarray(block[None], format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        yield frame


def measure_formats(run: Path, call: AssembledCall, scratch_directory: Path) -> None:
    """Processor time to decode a recording and read a turn every three seconds: all that depends on the format."""
    source = write_wav(scratch_directory / "source.wav", [call.samples[: 180 * SAMPLE_RATE]])
    print_header("format", "seconds for 3 minutes", "seconds for 30 minutes")
    for suffix in CODECS:
        times = []
        for copies in (1, 10):
            path, start_time = (
                encode_recording(source, scratch_directory / f"encoded.{suffix}", copies),
                time.process_time(),
            )
            with decode_recording(path, False, MAX_RECORDING_SECONDS) as copy:
                for start in range(0, 180 * copies, 3):
                    read_clip(Utterance(audio=copy.path, start=start, end=start + 2.5))
            times.append(f"{time.process_time() - start_time:.2f}")
        print_row(suffix, *times)


def main() -> None:
    measures = {
        measure.__name__.removeprefix("measure_"): measure
        for measure in (measure_accuracy, measure_speed, measure_memory, measure_formats)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", required=True, type=Path)
    parser.add_argument("--measure", nargs="+", choices=measures, default=list(measures))
    flags = parser.parse_args()
    call = assemble_call(read_test_turns(flags.run), np.random.default_rng(0))
    with TemporaryDirectory() as scratch_directory:
        for name in flags.measure:
            # A process inherits its parent's peak memory, so this one loads no model.
            run_in_new_process(partial(measures[name], flags.run, call, Path(scratch_directory)))
            print()


if __name__ == "__main__":
    main()
