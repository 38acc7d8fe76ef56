"""Predictions for audio under simulated recording conditions, through the model's ordinary prediction path."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from emojax.batching.dialogues import group_model_dialogues
from emojax.corpora.utterance import Utterance
from emojax.errors import UserError
from emojax.evaluation import condition_names as names
from emojax.evaluation.non_speech import generate_non_speech_clips
from emojax.features.audio import read_audible_clip, read_clip
from emojax.features.audio.degradations import add_noise, add_reverberation, apply_telephone_codec, pad_with_hiss
from emojax.features.audio.noise import NoiseSource
from emojax.features.transcripts.transcriber import TRANSCRIPT_SOURCES, Transcriber
from emojax.formatting import format_list, quote_text
from emojax.inference.predictor import Predictor
from emojax.scoring.metrics import NO_PREDICTION, get_predicted_ids
from emojax.scoring.priors import Prior
from emojax.waveform import SAMPLE_RATE, Waveform

CHUNK_SECONDS = 1200
"""The temporary files hold this much audio (77 MB) at a time, plus the rest of the last clip or dialogue."""

_DEGRADATIONS: dict[str, Callable[[Waveform, NoiseSource, np.random.Generator], Waveform]] = {
    "padded": lambda clip, _, rng: pad_with_hiss(clip, *names.PADDING_SECONDS, names.HISS_DECIBELS, rng),
    names.NOISE: lambda clip, noise, rng: add_noise(clip, noise.sample(len(clip), rng), names.NOISE_SNR_DECIBELS),
    "reverberation": lambda clip, _, rng: add_reverberation(clip, names.RT60_SECONDS, rng),
    "telephone": lambda clip, *_: apply_telephone_codec(clip),
}


@dataclass(frozen=True)
class ConditionResult:
    """A row for each labelled turn with audio; under `joined`, for each group; under `non_speech`, for each clip."""

    classes: tuple[str, ...]
    turns: list[Utterance]
    """As the model read them. Their temporary audio files no longer exist."""
    source_indices: list[tuple[int, ...]]
    """The indices of the input turns that each row was made from."""
    probabilities: Float[np.ndarray, "rows classes"]
    """NaN for a row that gets no emotion."""

    @property
    def labels(self) -> list[str | None]:
        return [turn.label for turn in self.turns]

    @property
    def predicted(self) -> list[str]:
        """Each row's most probable class, or "" if it gets no emotion."""
        class_ids = get_predicted_ids(self.probabilities).tolist()
        return ["" if class_id == NO_PREDICTION else self.classes[class_id] for class_id in class_ids]


class _InputRow(NamedTuple):
    turn: Utterance
    source_indices: tuple[int, ...]
    clip: Waveform | None
    """Replaces the audio of `turn`, unless it is None."""


def predict_under_condition(
    model: Predictor,
    turns: Sequence[Utterance],
    condition: str,
    noise_directory: Path | None = None,
    prior: Prior | None = None,
) -> ConditionResult:
    """Applies `condition`, a key of `CONDITIONS`, to the audio of `turns`, and predicts. Unlabelled turns are context.

    A clip's degradation is seeded by its samples, so it does not depend on the other turns. Noise comes from the
    recordings in `noise_directory`, or is synthesised. Raises `UserError` as `check_condition` does.
    """
    check_condition(model, turns, condition)
    noise = NoiseSource(noise_directory)
    if "text" in model.network.settings.modalities:
        model, turns = _prepare_transcripts(model, turns)
    if condition == names.JOINED:
        dialogues = _generate_joined_rows(turns)
    elif condition == names.NON_SPEECH:
        dialogues = _generate_non_speech_rows(turns, noise)
    else:
        dialogues = _generate_degraded_rows(model, turns, condition, noise)
    outputs = [
        (row, probabilities)
        for row, probabilities in _predict_in_chunks(model, dialogues, prior)
        if condition == names.NON_SPEECH or _is_labelled_clip(row.turn)
    ]
    outputs.sort(key=lambda output: output[0].source_indices)
    return ConditionResult(
        model.classes,
        [row.turn for row, _ in outputs],
        [row.source_indices for row, _ in outputs],
        np.array([probabilities for _, probabilities in outputs]),
    )


def check_condition(model: Predictor, turns: Sequence[Utterance], condition: str) -> None:
    """Raises `UserError` if `condition` is unknown, or cannot be applied to `turns` for `model`."""
    if condition not in names.CONDITIONS:
        raise UserError(f"There is no condition {quote_text(condition)}. Choose from {format_list(names.CONDITIONS)}.")
    if "audio" not in model.network.settings.modalities:
        raise UserError("The conditions degrade audio, and this model reads only text. Remove --conditions.")
    if not any(map(_is_labelled_clip, turns)):
        raise UserError("The conditions degrade audio, and no scored row has any. Remove --conditions.")
    if condition == names.JOINED and not group_joinable_turns(turns):
        raise UserError(
            f"The condition {names.JOINED} needs {names.JOINED_CLIP_COUNT} scored clips with the same speaker and "
            "label. Fill in the speaker column, or choose other conditions."
        )


def group_joinable_turns(turns: Sequence[Utterance]) -> list[tuple[int, ...]]:
    """Groups the indices of each speaker's clips of each label, in input order. An incomplete group is omitted."""
    indices_by_key: dict[tuple[str | None, ...], list[int]] = {}
    for index, turn in enumerate(turns):
        if turn.speaker and _is_labelled_clip(turn):
            indices_by_key.setdefault((turn.speaker, turn.label, turn.split), []).append(index)
    size = names.JOINED_CLIP_COUNT
    return [
        tuple(indices[start : start + size])
        for indices in indices_by_key.values()
        for start in range(0, len(indices) - size + 1, size)
    ]


def _is_labelled_clip(turn: Utterance) -> bool:
    return bool(turn.label and turn.audio)


def _prepare_transcripts(model: Predictor, turns: Sequence[Utterance]) -> tuple[Predictor, Sequence[Utterance]]:
    """Transcripts of temporary audio are not cached. A file's are imported now, because it lacks the new rows' ids."""
    features = model.features
    if features.transcripts not in TRANSCRIPT_SOURCES:
        turns = Transcriber(features.transcripts, features.whisper)(turns).turns
        features = features.model_copy(update={"transcripts": "corpus"})
    return replace(model, features=features, cache_transcripts=False), turns


def _generate_degraded_rows(
    model: Predictor, turns: Sequence[Utterance], condition: str, noise: NoiseSource
) -> Iterator[Iterable[_InputRow]]:
    def degrade_turn(index: int) -> _InputRow:
        if (clip := read_audible_clip(turns[index])) is not None:
            rng = np.random.default_rng([zlib.crc32(clip.tobytes()), zlib.crc32(condition.encode())])
            clip = _DEGRADATIONS[condition](clip, noise, rng)
        return _InputRow(turns[index], (index,), clip)

    for indices in group_model_dialogues(turns, model.network.settings):
        if any(_is_labelled_clip(turns[index]) for index in indices):
            yield map(degrade_turn, indices)


def _generate_joined_rows(turns: Sequence[Utterance]) -> Iterator[Iterable[_InputRow]]:
    for indices in group_joinable_turns(turns):
        texts = [turns[index].text for index in indices]
        turn = replace(turns[indices[0]], text=" ".join(texts) if all(texts) else "", dialogue=None)
        yield [_InputRow(turn, indices, np.concatenate([read_clip(turns[index]) for index in indices]))]


def _generate_non_speech_rows(turns: Sequence[Utterance], noise: NoiseSource) -> Iterator[Iterable[_InputRow]]:
    speaker = next(filter(_is_labelled_clip, turns)).speaker  # A model that normalises by speaker needs one.
    for index, clip in enumerate(generate_non_speech_clips(noise)):
        yield [_InputRow(Utterance(id=f"{names.NON_SPEECH}-{index + 1}", speaker=speaker), (), clip)]


def _predict_in_chunks(
    model: Predictor, dialogues: Iterator[Iterable[_InputRow]], prior: Prior | None
) -> Iterator[tuple[_InputRow, Float[np.ndarray, " classes"]]]:
    while True:
        with TemporaryDirectory(prefix="emojax-") as directory:
            if not (rows := _write_chunk(dialogues, Path(directory))):
                return
            result = model.compute_probabilities([row.turn for row in rows], prior)
        yield from zip(rows, np.where(result.has_prediction[:, None], result.probabilities, np.nan), strict=True)


def _write_chunk(dialogues: Iterator[Iterable[_InputRow]], directory: Path) -> list[_InputRow]:
    """Consumes whole dialogues up to `CHUNK_SECONDS`. Returns their rows, with each clip moved into a file."""
    from scipy.io import wavfile

    rows, sample_count = list[_InputRow](), 0
    for dialogue in dialogues:
        for turn, source_indices, clip in dialogue:
            if clip is not None:
                path = directory / f"{len(rows)}.wav"
                wavfile.write(path, SAMPLE_RATE, clip)  # As float32, which neither clips nor quantises.
                turn = replace(turn, audio=path, start=None, end=None, channel=None)
                sample_count += len(clip)
            rows.append(_InputRow(turn, source_indices, None))
        if sample_count >= CHUNK_SECONDS * SAMPLE_RATE:
            break
    return rows
