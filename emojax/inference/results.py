"""The results of inference: as arrays, as one `Prediction` for each turn, and as output rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from emojax.artifacts.rows import OutputRow
from emojax.corpora.utterance import Utterance
from emojax.features.diagnostics import TurnDiagnostics
from emojax.scoring.metrics import UNSCORED, get_class_ids


@dataclass(frozen=True)
class Prediction:
    """One turn's most probable class, and the probability of each. If both are empty, `note` or `error` says why."""

    label: str
    probabilities: dict[str, float]
    note: str = ""
    """Why the model had incomplete input, or none, such as "no speech"."""
    error: str = ""
    """Why the turn could not be read. `label` and `probabilities` are then empty."""
    abstained: bool | None = None
    """Whether the label is missing or less probable than `min_confidence`. None without `min_confidence`."""
    cut: bool = False
    """Whether the turn's text was truncated to the model's limit."""


class InferenceResult(NamedTuple):
    probabilities: Float[np.ndarray, "turns classes"]
    """NaN for a turn with no speech and no text, and for a clip of several turns."""
    diagnostics: TurnDiagnostics
    texts: Sequence[str] = ()
    """Each turn's text, provided or transcribed."""
    truncated_turns: Collection[int] = ()

    @property
    def has_prediction(self) -> Bool[np.ndarray, " turns"]:
        """False for a turn with an error or without probabilities."""
        mask = ~np.isnan(self.probabilities).any(1)
        mask[list(self.diagnostics.errors)] = False
        return mask


def build_prediction_rows(
    turns: Sequence[Utterance], predictions: Sequence[Prediction], classes: Sequence[str]
) -> Iterator[OutputRow]:
    """Yields `id`, `label`, `predicted`, `abstained`, each `p_<class>`, `cut`, `note` and `error` for each turn.

    Only `id`, `predicted` and the probabilities are always present. The others are omitted if no row has a value.
    """
    has_labels, class_ids = any(turn.label for turn in turns), get_class_ids([turn.label for turn in turns], classes)
    diagnostic_columns = [
        name for name in ("cut", "note", "error") if any(getattr(prediction, name) for prediction in predictions)
    ]
    for turn, class_id, prediction in zip(turns, class_ids, predictions, strict=True):
        row: OutputRow = {"id": turn.id}
        if has_labels:
            row["label"] = (turn.label or "") if class_id == UNSCORED else classes[class_id]
        row["predicted"] = prediction.label
        if prediction.abstained is not None:
            row["abstained"] = prediction.abstained
        row |= {f"p_{name}": round(prediction.probabilities[name], 8) if prediction.label else None for name in classes}
        yield row | {name: getattr(prediction, name) for name in diagnostic_columns}
