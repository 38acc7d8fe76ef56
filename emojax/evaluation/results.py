"""A saved model's results on labelled turns, as the contents of `evaluate`'s output files."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from emojax.artifacts.rows import OutputRow
from emojax.corpora import SPLITS, Utterance
from emojax.corpora.names import assign_pseudonyms, has_private_speakers
from emojax.errors import UserError
from emojax.evaluation.class_map import ClassMap
from emojax.evaluation.condition_names import CONDITIONS, NOISE, NON_SPEECH
from emojax.evaluation.conditions import check_condition, predict_under_condition
from emojax.evaluation.scores import Outcomes, score_column, score_condition, score_non_speech
from emojax.features.transcripts.transcriber import TRANSCRIPT_SOURCES
from emojax.formatting import format_count
from emojax.inference.results import InferenceResult, build_prediction_rows
from emojax.reports.evaluation import (
    EvaluationRun,
    build_column_tables,
    build_condition_tables,
    build_interval_table,
    render_evaluation_report,
)
from emojax.reports.markup import render_plain_text
from emojax.reports.runs import TurnPredictions, TurnRecord
from emojax.reports.tables import ReportTable
from emojax.scoring.abstention import compute_abstention_metrics
from emojax.scoring.formatting import format_metrics
from emojax.scoring.metrics import UNSCORED, ClassIds, get_class_ids, get_confidence, get_predicted_ids
from emojax.scoring.priors import Prior

log = logging.getLogger("emojax")


def select_split(turns: Sequence[Utterance], split: str) -> list[int]:
    """Returns the indices of the turns in `split`. A turn with no split is a test turn."""
    return [index for index, turn in enumerate(turns) if (turn.split or "test") == split]


def list_scored_splits(turns: Sequence[Utterance], true_ids: ClassIds) -> list[str]:
    """The last of these is the one that is reported in detail."""
    return [split for split in SPLITS if (true_ids[select_split(turns, split)] != UNSCORED).any()]


def clear_unscored_labels(turns: Sequence[Utterance], true_ids: ClassIds, split: str) -> list[Utterance]:
    """Returns `turns`, in which only the scored ones of `split` have a label."""
    indices = set(select_split(turns, split))
    return [
        turn if index in indices and true_ids[index] != UNSCORED else replace(turn, label=None)
        for index, turn in enumerate(turns)
    ]


@dataclass(frozen=True)
class Evaluation:
    """`turns` and `result` have the classes of `class_map`. `prior` is over the model's own classes.

    A labelled turn that gets no emotion counts as an error, as in training. One whose audio is unreadable is unscored.
    """

    class_map: ClassMap
    turns: Sequence[Utterance]
    result: InferenceResult
    prior: Prior | None = None
    min_confidence: float | None = None

    @cached_property
    def outcomes(self) -> Outcomes:
        classes, turn_ids = self.class_map.classes, np.arange(len(self.turns))
        true_ids = get_class_ids([turn.label for turn in self.turns], classes)
        true_ids[list(self.result.diagnostics.errors)] = UNSCORED
        predicted_ids = get_predicted_ids(self.result.probabilities)
        return Outcomes(classes, self.class_map.background, self.turns, turn_ids, true_ids, predicted_ids)

    @cached_property
    def splits(self) -> list[str]:
        return list_scored_splits(self.turns, self.outcomes.true_ids)

    @property
    def primary_metric(self) -> str:
        """A saved model lacks `train.select_by`, but its default prior follows from it."""
        if self.class_map.priors.default == "equal":
            return "uwa"
        return "micro_f1" if self.class_map.background else "weighted_f1"

    def build_prediction_rows(self) -> Iterator[OutputRow]:
        decoder = replace(self.class_map.model, priors=self.class_map.priors)
        predictions = decoder.build_predictions(self.result, self.min_confidence)
        return build_prediction_rows(self.turns, predictions, self.class_map.classes)

    def score_split(self, split: str, columns: Mapping[str, Mapping[str, Sequence[int]]]) -> dict[str, Any]:
        """Returns an entry of `metrics.json`. `columns` has the result of `group_by_column` for each column."""
        class_map, indices = self.class_map, select_split(self.turns, split)
        true_ids, probabilities = self.outcomes.true_ids[indices], self.result.probabilities[indices]
        prior = class_map.merge_prior(self.prior)
        scores = class_map.priors.compute_metrics(true_ids, probabilities, class_map.background, prior)
        if self.min_confidence is not None:
            outputs = get_predicted_ids(probabilities), get_confidence(probabilities)
            scores["abstention"] = compute_abstention_metrics(
                true_ids, *outputs, self.min_confidence, class_map.classes, class_map.background
            )
        scores |= self.outcomes.select_scored(indices).compute_intervals()
        if columns:
            is_in_split = np.isin(self.outcomes.turn_ids, indices)
            outcomes = replace(self.outcomes, true_ids=np.where(is_in_split, self.outcomes.true_ids, UNSCORED))
            scores["by"] = {column: score_column(outcomes, groups) for column, groups in columns.items()}
        return scores

    def score_conditions(self, conditions: Sequence[str], noise_directory: Path | None) -> dict[str, Any]:
        """Scores the last scored split under each condition. One that has no usable clips is skipped with a warning."""
        turns, scores = clear_unscored_labels(self.turns, self.outcomes.true_ids, self.splits[-1]), {}
        for condition in conditions:
            try:
                check_condition(self.class_map.model, turns, condition)
            except UserError as error:
                log.warning("Skipping %s. %s", condition, error)
            else:
                scores[condition] = self._score_condition(turns, condition, noise_directory)
        return scores

    def _score_condition(
        self, turns: Sequence[Utterance], condition: str, noise_directory: Path | None
    ) -> dict[str, Any]:
        description = CONDITIONS[condition]
        if condition in (NOISE, NON_SPEECH):
            description += "; the noise is " + ("from your recordings" if noise_directory else "synthesised")
        log.info("Condition %s: %s.", condition, description)
        result = predict_under_condition(self.class_map.model, turns, condition, noise_directory, self.prior)
        predicted_ids = get_predicted_ids(self.class_map.merge_probabilities(result.probabilities))
        if condition == NON_SPEECH:
            return {"description": description} | score_non_speech(predicted_ids)
        if self._keeps_clean_text(turns):
            description += "; with the clean text"
        return {"description": description} | score_condition(self.outcomes, result, predicted_ids)

    def format_summary(self, metrics: Mapping[str, Mapping[str, Any]]) -> str:
        tables = [build_interval_table(metrics), *self._build_tables(metrics[self.splits[-1]], {})]
        return "\n\n".join([format_metrics(metrics), *map(render_plain_text, tables)])

    def render_report(self, metrics: Mapping[str, Mapping[str, Any]], data_name: str, notes: Sequence[str]) -> str:
        """The report of the last scored split. Speaker names that look like account ids are replaced."""
        class_map, priors, scores = self.class_map, self.class_map.priors, metrics[self.splits[-1]]
        pseudonyms = assign_pseudonyms(self.turns) if has_private_speakers(self.turns) else {}
        class_prior = priors.resolve_prior(class_map.merge_prior(self.prior))
        prior_name = scores["calibration"]["prior"]
        settings = {"seed": 0, "train.select_by": self.primary_metric, "data.background": class_map.background}
        record = {
            "corpus": data_name,
            "protocol": self._protocol,
            "data": [
                f"{split}: {format_count(entry['scored_turns'], 'scored turn')}" for split, entry in metrics.items()
            ],
            "leakage": [],
            "notes": notes,
            "training_counts": dict(zip(priors.classes, priors.counts, strict=True)),
            "versions": {"emojax": version("emojax")},
            "calibration": {
                "temperature": priors.temperature,
                "prior": prior_name if isinstance(prior_name, str) else "custom",
                "shares": dict(zip(priors.classes, (class_prior / class_prior.sum()).tolist(), strict=True)),
                "test_error_before": None,
            },
        }
        settings["model.name"] = class_map.model.network.settings.name
        run = EvaluationRun(Path(), settings, {"test": scores}, record, self._build_turn_predictions(pseudonyms))
        return render_evaluation_report(run, self._build_tables(scores, pseudonyms))

    @property
    def _protocol(self) -> str:
        return f"a saved model on {f'the {self.splits[-1]} split' if any(t.split for t in self.turns) else 'all rows'}"

    def _keeps_clean_text(self, turns: Sequence[Utterance]) -> bool:
        """Whether the model reads a text that is not recognised from the degraded audio."""
        model, source = self.class_map.model, self.class_map.model.features.transcripts
        has_given_text = source in ("auto", "corpus") and any(turn.text for turn in turns if turn.label)
        return "text" in model.network.settings.modalities and (has_given_text or source not in TRANSCRIPT_SOURCES)

    def _build_tables(self, scores: Mapping[str, Any], pseudonyms: Mapping[str | None, str]) -> list[ReportTable]:
        protocol = self._protocol.capitalize()
        return [
            *build_condition_tables(scores, self.primary_metric, protocol),
            *build_column_tables(scores, self.primary_metric, protocol, pseudonyms),
        ]

    def _build_turn_predictions(self, pseudonyms: Mapping[str | None, str]) -> TurnPredictions:
        indices, records = select_split(self.turns, self.splits[-1]), []
        for index in indices:
            turn = self.turns[index]
            speaker, text = pseudonyms.get(turn.speaker, turn.speaker), self.result.texts[index]
            ratings = turn.valence, turn.arousal
            records.append(TurnRecord(index, turn.id, turn.dialogue, speaker, text, turn.label, *ratings, None, None))
        return TurnPredictions(records, self.outcomes.true_ids[indices], self.result.probabilities[indices])
