"""The Python API of a trained model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from emojax.corpora import casefold_name
from emojax.corpora.manifest.data_frames import DataFrame
from emojax.corpora.utterance import Utterance
from emojax.errors import UserError
from emojax.features.diagnostics import collect_diagnostics, format_turn_errors
from emojax.features.extraction import extract_to_memory
from emojax.features.speech.acoustics import enrol_speakers
from emojax.inference.forward import compile_buckets
from emojax.inference.inputs import TurnInput, parse_dialogues, parse_turns
from emojax.inference.live import LiveDialogue
from emojax.inference.pipeline import InferencePipeline
from emojax.inference.results import Prediction
from emojax.inference.timeline import Timeline, timeline_of
from emojax.scoring.priors import Prior


class Predictor(InferencePipeline):
    """What `emojax.load` returns.

    In every method, `prior` is "equal", "training" or a weight for each class (default: the model's own), and a turn
    whose label is less probable than `min_confidence` is marked as abstained. Invalid input raises `UserError`.
    """

    def __repr__(self) -> str:
        return f"<emojax {self.network.settings.name} model: {', '.join(self.classes)}>"

    def predict(
        self, dialogue: Iterable[TurnInput] | DataFrame, prior: Prior | None = None, min_confidence: float | None = None
    ) -> list[Prediction]:
        """A prediction for each turn of one dialogue, in spoken order. An unreadable clip raises `UserError`.

        A data frame is a manifest: each row gets a prediction, in the context of its own `dialogue`.
        """
        turns = parse_turns(dialogue)
        predictions = self._predict_turns(turns, prior, min_confidence)
        if errors := {index: prediction.error for index, prediction in enumerate(predictions) if prediction.error}:
            raise UserError(f"Some turns cannot be read:\n{format_turn_errors(turns, errors)}")
        return predictions

    def predict_many(
        self,
        dialogues: Iterable[Iterable[TurnInput] | DataFrame] | DataFrame,
        prior: Prior | None = None,
        min_confidence: float | None = None,
    ) -> list[list[Prediction]]:
        """As `predict` for many dialogues, in batches. An unreadable clip only sets its prediction's `error`.

        A data frame gives its dialogues in order of first appearance.
        """
        parsed_dialogues = parse_dialogues(dialogues)
        turns = [turn for dialogue in parsed_dialogues for turn in dialogue]
        predictions = iter(self._predict_turns(turns, prior, min_confidence))
        return [[next(predictions) for _ in dialogue] for dialogue in parsed_dialogues]

    def timeline(
        self,
        recording: str | Path,
        *,
        channels: bool = False,
        turns: str | Path | None = None,
        speakers: int | None = None,
        prior: Prior | None = None,
        min_confidence: float | None = None,
    ) -> Timeline:
        """Predictions for the turns of a long recording: detected, or listed in the RTTM or subtitle file `turns`.

        With `channels`, each channel is a speaker. With neither, speakers are separated by voice, and `speakers` may
        give their count.
        """
        return timeline_of(
            self,
            recording,
            channels=channels,
            turns=turns,
            speakers=speakers,
            prior=prior,
            min_confidence=min_confidence,
        )

    def live(self, prior: Prior | None = None, min_confidence: float | None = None) -> LiveDialogue:
        """A new dialogue, to which turns are added as they are spoken. The model must be causal."""
        return LiveDialogue(self, prior, min_confidence)

    def warm_up(self, recogniser: bool = False) -> None:
        """Loads the encoders and compiles every batch shape. With `recogniser`, also those of the local Whisper."""
        for stream in self.streams:
            stream.warm_up()
        compile_buckets(self.network, self.params, extract_to_memory(self.streams, [Utterance()]), self.mesh)
        if recogniser:
            self._transcriber.warm_up()

    def enrolled(self, clips: Iterable[Path | Utterance] | DataFrame) -> "Predictor":
        """For a model that normalises by neutral speech: a copy with the statistics of the speakers in `clips`.

        Clips labelled with another emotion are ignored, so `clips` may be a whole labelled manifest.
        """
        if not self.features.needs_enrolment(self.network.settings):
            raise UserError("This model does not normalise by neutral speech, so it has no use for enrolment clips.")
        label = casefold_name(self.features.neutral_label)
        turns = [turn for turn in parse_turns(clips) if turn.audio and label == casefold_name(turn.label or label)]
        if not turns:
            raise UserError(f"No enrolment turn has audio and the label {self.features.neutral_label!r}, or no label.")
        dataset = extract_to_memory(self.streams, turns)
        if errors := collect_diagnostics(dataset, ()).errors:
            raise UserError(f"Some enrolment clips cannot be read:\n{format_turn_errors(turns, errors)}")
        return replace(self, streams=enrol_speakers(dataset, range(len(turns))))

    def _predict_turns(
        self, turns: Sequence[Utterance], prior: Prior | None, min_confidence: float | None
    ) -> list[Prediction]:
        self.check_options(prior, min_confidence)
        return self.build_predictions(self.compute_probabilities(turns, prior), min_confidence)
