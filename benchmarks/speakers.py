"""Diarisation of constructed mono calls, from actors that neither the model nor the speaker projection has seen.

    python -m benchmarks.speakers --run=RUN [--measure speakers emotions speed] [--calls=12]

RUN is a run of fold 0 of configs/speech.py:ravdess; `speakers` does not need it. A call joins 20 trimmed clips of
random emotions, by that fold's test actors or by four of nEMO's, with gaps of 0.1 to 0.5 s, and passes through a
telephone codec. A clip is found if one turn covers 80% of it, and no other turn or clip overlaps either by over 0.1 s.
The diarisation error has no collar.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

import emojax
from benchmarks.processes import measure_process
from benchmarks.tables import print_header, print_row
from benchmarks.timeline import CALL_SECONDS, add_noise, format_uwa, write_wav
from emojax.corpora import Utterance, read_corpus
from emojax.corpora.readers.ravdess import EMOBOX_TEST_ACTORS
from emojax.encoders.resemblyzer import load_speaker_encoder
from emojax.features.audio import SAMPLE_RATE, read_clip
from emojax.features.audio.degradations import apply_telephone_codec
from emojax.features.speakers import Diariser
from emojax.inference.timeline.detection import detect_spans
from emojax.inference.timeline.recording import MAX_RECORDING_SECONDS, decode_recording
from emojax.inference.timeline.result import TimedTurn, TurnSpan

TEST_ACTORS = {"ravdess": EMOBOX_TEST_ACTORS[0], "nemo": ("KD0", "MK0", "TP0", "WR0")}
TURN_COUNT, GAP_SECONDS = 20, (0.1, 0.5)
TRIM_DECIBELS, TRIM_FRAME_SAMPLES = 30, SAMPLE_RATE // 50
MIN_COVERAGE, TOLERANCE_SECONDS = 0.8, 0.1


class Scenario(NamedTuple):
    speaker_count: int = 2
    switch_rate: float = 1
    """The probability that the next clip is another speaker's."""
    is_count_given: bool = False
    is_telephone: bool = True
    is_noisy: bool = False


SCENARIOS = {
    "Two, alternating": Scenario(),
    "The same, noise 20 dB down": Scenario(is_noisy=True),
    "Two, changing at 60% of the gaps": Scenario(switch_rate=0.6),
    "The same, wideband": Scenario(switch_rate=0.6, is_telephone=False),
    "The same, telephone, count given": Scenario(switch_rate=0.6, is_count_given=True),
    "One": Scenario(1, 0),
    "One, wideband": Scenario(1, 0, is_telephone=False),
    "Three": Scenario(3),
    "Three, count given": Scenario(3, is_count_given=True),
    "Four": Scenario(4),
    "Four, count given": Scenario(4, is_count_given=True),
}


class ConstructedCall(NamedTuple):
    samples: np.ndarray
    clips: list[Utterance]
    """In spoken order, each with its span in the call."""


class CallScore(NamedTuple):
    found_fraction: float
    missed_seconds: float
    false_alarm_seconds: float
    confused_seconds: float
    speech_seconds: float
    has_correct_count: bool


def construct_calls(corpus: str, scenario: Scenario, call_count: int) -> Iterator[ConstructedCall]:
    rng, turns = np.random.default_rng(0), read_corpus(corpus).turns
    groups = rng.permutation([*combinations(TEST_ACTORS[corpus], scenario.speaker_count)])
    for index in range(call_count):
        pools = [[turn for turn in turns if turn.speaker == name] for name in groups[index % len(groups)]]
        orders = [iter(rng.permutation(len(pool))) for pool in pools]
        is_switch = rng.random(TURN_COUNT) < scenario.switch_rate
        speaker_ids = (is_switch * rng.integers(1, max(len(pools), 2), TURN_COUNT)).cumsum() % len(pools)
        yield join_clips([pools[id_][next(orders[id_])] for id_ in speaker_ids], scenario, rng)


def join_clips(turns: Sequence[Utterance], scenario: Scenario, rng: np.random.Generator) -> ConstructedCall:
    parts, clips, position = [], [], 0
    for turn in turns:
        clip, gap = trim_clip(read_clip(turn)), np.zeros(int(rng.uniform(*GAP_SECONDS) * SAMPLE_RATE), np.float32)
        start, end = position / SAMPLE_RATE, (position + len(clip)) / SAMPLE_RATE
        clips.append(Utterance(label=turn.label, speaker=turn.speaker, start=start, end=end))
        parts += [clip, gap]
        position += len(clip) + len(gap)
    samples = np.concatenate(parts)
    if scenario.is_noisy:
        samples = add_noise(samples, float(np.median([clip.std() for clip in parts[::2]])), rng).astype(np.float32)
    return ConstructedCall(apply_telephone_codec(samples) if scenario.is_telephone else samples, clips)


def trim_clip(clip: np.ndarray) -> np.ndarray:
    power = clip[: len(clip) // TRIM_FRAME_SAMPLES * TRIM_FRAME_SAMPLES].reshape(-1, TRIM_FRAME_SAMPLES).var(axis=1)
    first, last = np.flatnonzero(power >= power.max() * 10 ** (-TRIM_DECIBELS / 10))[[0, -1]]
    return clip[first * TRIM_FRAME_SAMPLES : (last + 1) * TRIM_FRAME_SAMPLES]


def match_turns(clips: Sequence[Utterance], turns: Sequence[TurnSpan | TimedTurn]) -> tuple[np.ndarray, np.ndarray]:
    """The seconds that each clip shares with each turn, and whether each clip is found."""
    clip_times, turn_times = (np.array([(span.start, span.end) for span in spans]) for spans in (clips, turns))
    overlaps = np.minimum(clip_times[:, 1:], turn_times[:, 1]) - np.maximum(clip_times[:, :1], turn_times[:, 0])
    is_overlap = overlaps > TOLERANCE_SECONDS
    is_unique = (is_overlap.sum(axis=1) == 1) & (is_overlap.sum(axis=0)[overlaps.argmax(axis=1)] == 1)
    return overlaps.clip(0), is_unique & (overlaps.max(axis=1) >= MIN_COVERAGE * np.diff(clip_times)[:, 0])


def score_call(clips: Sequence[Utterance], turns: Sequence[TurnSpan]) -> CallScore:
    overlaps, is_found = match_turns(clips, turns)
    true_ids, ids = (np.unique([span.speaker for span in spans], return_inverse=True)[1] for spans in (clips, turns))
    confusion = np.eye(true_ids.max() + 1)[true_ids].T @ overlaps @ np.eye(ids.max() + 1)[ids]
    speech, detected = (sum(span.end - span.start for span in spans) for spans in (clips, turns))
    shared, correct = overlaps.sum(), confusion[linear_sum_assignment(-confusion)].sum()
    errors = speech - shared, detected - shared, shared - correct
    return CallScore(is_found.mean(), *errors, speech, true_ids.max() == ids.max())


def diarise_call(call: ConstructedCall, scenario: Scenario, path: Path) -> list[TurnSpan]:
    diariser = Diariser(load_speaker_encoder(), scenario.speaker_count if scenario.is_count_given else None)
    with decode_recording(write_wav(path, [call.samples]), False, MAX_RECORDING_SECONDS) as decoded:
        return detect_spans(decoded, path, False, diariser)


def measure_speakers(flags: argparse.Namespace, path: Path) -> None:
    print_header("speakers", "corpus", "turns found", "diarisation error", "of which confusion", "count correct")
    for name, scenario in SCENARIOS.items():
        for corpus in TEST_ACTORS:
            calls = construct_calls(corpus, scenario, flags.calls)
            scores = [score_call(call.clips, diarise_call(call, scenario, path)) for call in calls]
            mean = CallScore(*np.mean(scores, axis=0))
            error = mean.missed_seconds + mean.false_alarm_seconds + mean.confused_seconds
            fractions = mean.found_fraction, error / mean.speech_seconds, mean.confused_seconds / mean.speech_seconds
            correct = f"{sum(score.has_correct_count for score in scores)} of {len(scores)}"
            print_row(name, corpus, *(f"{fraction:.1%}" for fraction in fractions), correct)


def measure_emotions(flags: argparse.Namespace, path: Path) -> None:
    """Two alternating speakers. A clip gets the label of the turn that overlaps it most."""
    model = emojax.load(flags.run)
    print_header("corpus", "UWA, timeline", "the same, clips not found as errors", "UWA, clip by clip")
    for corpus in TEST_ACTORS:
        clips, rows = list[Utterance](), []
        for call in construct_calls(corpus, Scenario(), flags.calls):
            turns = model.timeline(write_wav(path, [call.samples])).turns
            singles = model.predict_many([Utterance(audio=path, start=clip.start, end=clip.end)] for clip in call.clips)
            for overlaps, is_found, (single,) in zip(*match_turns(call.clips, turns), singles, strict=True):
                label = turns[overlaps.argmax()].label if overlaps.any() else None
                rows.append((label, label if is_found else None, single.label))
            clips += call.clips
        print_row(corpus, *(format_uwa(clips, labels) for labels in zip(*rows, strict=True)))


def measure_speed(flags: argparse.Namespace, path: Path) -> None:
    """The whole command, with start-up, on calls that are joined into 30 minutes."""
    samples = np.concatenate([call.samples for call in construct_calls("ravdess", Scenario(), 50)])
    samples = samples[: CALL_SECONDS * SAMPLE_RATE]
    arguments = f"--model={flags.run}", "--timeline", write_wav(path, [samples]), f"--output={path.with_suffix('.csv')}"
    seconds, duration = measure_process("-m", "emojax.predict", *arguments).seconds, len(samples) / SAMPLE_RATE
    print_header("minutes", "seconds", "times real time")
    print_row(f"{duration / 60:.0f}", f"{seconds:.0f}", f"{duration / seconds:.0f}")


def main() -> None:
    measures = {"speakers": measure_speakers, "emotions": measure_emotions, "speed": measure_speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--measure", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--calls", type=int, default=12, help="for each corpus and scenario")
    flags = parser.parse_args()
    if not flags.run and flags.measure != ["speakers"]:
        parser.error("emotions and speed need --run")
    with TemporaryDirectory() as directory:
        for name in flags.measure:
            measures[name](flags, Path(directory) / "call.wav")
            print()


if __name__ == "__main__":
    main()
