"""The stages of inference: validate, transcribe, extract features, batch, run the network, decode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from emojax.batching.dialogues import group_model_dialogues
from emojax.config.schema import FeatureSettings
from emojax.corpora.utterance import Utterance
from emojax.errors import UserError
from emojax.features.audio import read_audible_clip
from emojax.features.diagnostics import TurnDiagnostics, collect_diagnostics, has_model_input, is_blank
from emojax.features.extraction import FeatureDataset, extract_to_memory
from emojax.features.selection import create_transcriber
from emojax.features.speakers import count_speakers
from emojax.features.speech.acoustics import check_speakers_enrolled
from emojax.features.stream import Stream
from emojax.features.transcripts import Transcriber
from emojax.inference.forward import compute_logits
from emojax.inference.results import InferenceResult, Prediction
from emojax.inference.whole_recordings import (
    LONG_TURN_SECONDS,
    SEVERAL_TURNS,
    find_whole_recordings,
    may_hold_several_turns,
)
from emojax.models.network import Network, Params
from emojax.scoring.abstention import check_min_confidence, should_abstain
from emojax.scoring.priors import Prior, Priors


@dataclass(frozen=True, repr=False)
class InferencePipeline:
    """A trained model with its feature streams. `Predictor` adds the public methods."""

    network: Network
    params: Params
    features: FeatureSettings
    streams: Sequence[Stream]
    priors: Priors
    background: str
    """The class that micro F1 excludes, or ""."""
    mesh: Mesh
    whisper_revision: str = ""
    class_map: tuple[str, ...] = ()
    mean_clip_seconds: float = 0.0
    """Of the training corpus, or 0 if it is unknown or has no audio."""
    cache_transcripts: bool = True
    speaker_encoder_path: Path | None = None
    """A self-contained model's copy of the speaker encoder."""

    @property
    def classes(self) -> tuple[str, ...]:
        return self.priors.classes

    def check_options(self, prior: Prior | None, min_confidence: float | None = None) -> None:
        """Raises `UserError` for an invalid `prior` or `min_confidence`, before any slow work."""
        check_min_confidence(min_confidence)
        self.priors.resolve_prior(prior)

    def compute_probabilities(self, turns: Sequence[Utterance], prior: Prior | None = None) -> InferenceResult:
        """Runs every stage up to decoding. Turns with the same `dialogue` are each other's context.

        An unreadable clip is reported in the result's `diagnostics`, and does not raise. A clip that holds
        several turns gets no probabilities, and a note.
        """
        self.check_options(prior)
        if not turns:
            return InferenceResult(np.zeros((0, len(self.classes))), TurnDiagnostics({}, {}))
        dialogues = group_model_dialogues(turns, self.network.settings)
        dataset, diagnostics = self.extract_features(turns, self.cache_transcripts)
        probabilities = self.run_network(dataset, dialogues, prior)
        self.clear_whole_recordings(turns, dataset, diagnostics, probabilities, prior)
        return InferenceResult(probabilities, diagnostics, [turn.text for turn in dataset.turns], dataset.truncated)

    def extract_features(
        self, turns: Sequence[Utterance], cache_transcripts: bool
    ) -> tuple[FeatureDataset, TurnDiagnostics]:
        """Transcribes the clips that need it, and extracts every stream's features into memory."""
        uses_text, failed_transcriptions = "text" in self.network.settings.modalities, set[int]()
        if not uses_text and not any(turn.audio for turn in turns):
            raise UserError("This model reads audio alone, and no turn has any. In Python, pass a clip as a Path.")
        turns = [replace(turn, text="") if turn.text and is_blank(turn.text) else turn for turn in turns]
        if uses_text or self.features.transcripts == "whisper":
            transcription = self._transcriber(turns, use_cache=cache_transcripts)
            turns, failed_transcriptions = transcription.turns, set(transcription.failed)
        dataset = extract_to_memory([stream.for_prediction() for stream in self.streams], turns)
        check_speakers_enrolled(dataset, range(len(turns)), "Give some as --enrol=CLIPS, or to `enrolled` in Python.")
        diagnostics = collect_diagnostics(dataset, failed_transcriptions)
        for index in [index for index in diagnostics.errors if not turns[index].audio and not turns[index].text]:
            del diagnostics.errors[index]  # An empty row is an error only when training an audio model.
            diagnostics.notes[index] = "no text or audio"
        return dataset, diagnostics

    def run_network(
        self, dataset: FeatureDataset, dialogues: Sequence[Sequence[int]], prior: Prior | None
    ) -> Float[np.ndarray, "turns classes"]:
        """Calibrated probabilities under `prior`. `dialogues` holds indices into `dataset.turns`.

        A turn with no speech and no text gets NaN, but still counts as a turn of its dialogue.
        """
        logits = compute_logits(self.network, self.params, dataset, dialogues, self.mesh)
        return np.where(has_model_input(dataset)[:, None], self.priors.compute_probabilities(logits, prior), np.nan)

    def build_predictions(self, result: InferenceResult, min_confidence: float | None = None) -> list[Prediction]:
        """Decodes each row of `result` to its most probable class."""
        errors, notes = result.diagnostics
        has_prediction = result.has_prediction.tolist()
        predictions = [
            Prediction(
                self.classes[row.index(max(row))],
                dict(zip(self.classes, row, strict=True)),
                notes.get(index, ""),
                cut=index in result.truncated_turns,
            )
            if has_prediction[index]
            else Prediction("", {}, notes.get(index, ""), errors.get(index, ""))
            for index, row in enumerate(result.probabilities.tolist())
        ]
        if min_confidence is None:
            return predictions
        abstained = should_abstain(result.probabilities.max(1), min_confidence).tolist()
        return [
            replace(prediction, abstained=is_abstained or not prediction.label)
            for prediction, is_abstained in zip(predictions, abstained, strict=True)
        ]

    def clear_whole_recordings(
        self,
        turns: Sequence[Utterance],
        dataset: FeatureDataset,
        diagnostics: TurnDiagnostics,
        probabilities: Float[np.ndarray, "turns classes"],
        prior: Prior | None,
    ) -> None:
        """For each clip of several turns, sets its row of `probabilities` to NaN, and adds a note to `diagnostics`."""
        if self.mean_clip_seconds > LONG_TURN_SECONDS:  # It was trained to label whole recordings.
            return
        reads_audio, has_input = "audio" in self.network.settings.modalities, ~np.isnan(probabilities).any(1)
        indices = [
            index
            for index, turn in enumerate(turns)
            if may_hold_several_turns(turn)
            and has_input[index]
            and index not in diagnostics.errors
            and (reads_audio or dataset.turns[index].text != turn.text)  # Otherwise the audio was not used.
        ]

        def classify(excerpts: FeatureDataset) -> Float[np.ndarray, "turns classes"]:
            return self.run_network(excerpts, [[index] for index in range(len(excerpts.turns))], prior)

        def count_clip_speakers(turn: Utterance) -> int:
            clip = read_audible_clip(turn)  # With imported transcripts, this is the first read of the audio.
            return 0 if clip is None else count_speakers(clip, self.speaker_encoder_path)

        max_seconds = self.features.max_seconds
        for index in find_whole_recordings(dataset, indices, probabilities, max_seconds, classify, count_clip_speakers):
            probabilities[index], diagnostics.notes[index] = np.nan, SEVERAL_TURNS

    @cached_property
    def _transcriber(self) -> Transcriber:
        return create_transcriber(self.features, self.whisper_revision)
