"""The contents of `run.json` and `test_turns.jsonl`, from which reports are rendered."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from emojax.artifacts.rows import OutputRow
from emojax.config.schema import Config
from emojax.corpora.names import assign_pseudonyms
from emojax.features.text.words import Words
from emojax.scoring.calibration import compute_calibration_error
from emojax.scoring.priors import Priors
from emojax.training.fold_data import PreparedFeatures
from emojax.training.warm_start import list_warm_start_notes


def list_notes(config: Config, prepared: PreparedFeatures) -> list[str]:
    return [*prepared.data.corpus.notes, *list_model_notes(config, prepared)]


def list_model_notes(config: Config, prepared: PreparedFeatures) -> list[str]:
    """The notes for the model card: unlike the corpus's, they name no file, speaker or column."""
    note_counts = Counter(prepared.diagnostics.notes.values())
    return [
        *(f"{count:,} turns are flagged: {note}." for note, count in note_counts.items()),
        *(stream.licence for stream in prepared.features.streams if stream.licence),
        *list_warm_start_notes(config),
    ]


def build_run_record(config: Config, prepared: PreparedFeatures) -> dict[str, Any]:
    data = prepared.data
    return {
        "corpus": data.corpus.name,
        "protocol": data.protocol,
        "data": data.summarise(),
        "notes": list_notes(config, prepared),
        "training_counts": dict(zip(data.classes, data.count_training_classes(), strict=True)),
        "transcripts": _compute_transcript_errors(config, prepared),
        "versions": {package: version(package) for package in ("emojax", "jax", "flax", "optax")},
    }


def build_calibration_record(
    priors: Priors, test_logits: Float[np.ndarray, "turns classes"], test_labels: Int[np.ndarray, " turns"]
) -> dict[str, Any]:
    class_prior = priors.resolve_prior(None)
    uncalibrated = replace(priors, temperature=1.0).compute_probabilities(test_logits)
    return {
        "temperature": priors.temperature,
        "prior": priors.default,
        "shares": dict(zip(priors.classes, (class_prior / class_prior.sum()).tolist(), strict=True)),
        "test_error_before": compute_calibration_error(uncalibrated, test_labels, class_prior),
    }


def build_test_turn_rows(
    config: Config, prepared: PreparedFeatures, probabilities: Float[np.ndarray, "turns classes"]
) -> Iterator[OutputRow]:
    data, features, indices = prepared.data, prepared.features, prepared.data.get_turn_indices("test")
    known_counts: Sequence[int | None] = [None] * len(indices)
    for stream in features.streams:
        if isinstance(stream, Words):
            examples = features.iter_examples(stream, indices)
            known_counts = [int(stream.get_known_mask(example.values).sum()) for example in examples]
    pseudonyms = assign_pseudonyms(data.corpus.turns) if data.corpus.private_speakers else {}
    uses_recogniser = _uses_recognised_text(config, prepared)
    for index, row, known_count in zip(indices, probabilities.round(8).tolist(), known_counts, strict=True):
        turn = features.turns[index]
        yield {
            "turn": index,
            **{name: getattr(turn, name) for name in ("id", "dialogue", "text", "label", "valence", "arousal")},
            "speaker": pseudonyms.get(turn.speaker, turn.speaker),
            "class": int(data.labels[index]),
            "probabilities": [None if math.isnan(value) else value for value in row],
            "transcribed": bool(turn.text) if uses_recogniser else None,
            "known_words": known_count,
        }


def _uses_recognised_text(config: Config, prepared: PreparedFeatures) -> bool:
    prefers_corpus_text = config.features.transcripts in ("auto", "corpus")
    return "text" in config.model.modalities and (bool(prepared.recogniser) or not prefers_corpus_text)


def _compute_transcript_errors(config: Config, prepared: PreparedFeatures) -> dict[str, Any] | None:
    if not _uses_recognised_text(config, prepared):
        return None

    from emojax.scoring.word_errors import word_errors

    references, hypotheses = prepared.data.corpus.turns, prepared.features.turns
    indices = prepared.data.get_turn_indices("test")
    if config.features.transcripts == "auto":  # It transcribes only the turns that have no text.
        indices = [index for index in indices if not references[index].text]
    errors = word_errors([references[index].text for index in indices], [hypotheses[index].text for index in indices])
    return {"source": prepared.recogniser.get("name", "imported"), **errors}
