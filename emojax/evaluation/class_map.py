"""`evaluate --class-map`, which renames the data's labels and merges the model's classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from emojax.corpora import Corpus, Utterance, casefold_name, relabel
from emojax.corpora.combining import parse_class_map
from emojax.errors import UserError
from emojax.formatting import escape_name, format_list, quote_text
from emojax.inference.predictor import Predictor
from emojax.scoring.metrics import PerTurnAndClass, get_class_ids
from emojax.scoring.priors import Prior, Priors

_FLAG = "--class-map"


@dataclass(frozen=True)
class ClassMap:
    """`label_changes` has the new name of each case-folded label, or "" to leave its rows unscored."""

    model: Predictor
    label_changes: Mapping[str, str]
    output_names: tuple[str, ...]
    """The new name of each of the model's classes. Equal names merge their classes."""

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.output_names))

    @property
    def background(self) -> str:
        return dict(zip(self.model.classes, self.output_names, strict=True)).get(self.model.background, "")

    @property
    def priors(self) -> Priors:
        counts = self.model.priors.counts @ self._merge_matrix
        return replace(self.model.priors, classes=self.classes, counts=tuple(map(int, counts)))

    def relabel_turns(self, turns: Sequence[Utterance]) -> Sequence[Utterance]:
        labels = {casefold_name(label) for label in {turn.label for turn in turns} if label}
        entries = [f"{old}={new}" for old, new in self.label_changes.items() if old in labels]
        return relabel(Corpus("", tuple(turns)), entries).turns

    def merge_probabilities(self, probabilities: Float[np.ndarray, "turns outputs"]) -> PerTurnAndClass:
        return probabilities @ self._merge_matrix

    def merge_prior(self, prior: Prior | None) -> Prior | None:
        """The prior that the merged probabilities assume, given the `prior` of the model's."""
        is_only_renamed = len(self.classes) == len(self.model.classes)
        if self.classes == self.model.classes or (is_only_renamed and not isinstance(prior, Mapping)):
            return prior
        weights = self.model.priors.resolve_prior(prior) @ self._merge_matrix
        return dict(zip(self.classes, weights.tolist(), strict=True))

    @cached_property
    def _merge_matrix(self) -> Float[np.ndarray, "outputs classes"]:
        return np.eye(len(self.classes))[get_class_ids(self.output_names, self.classes)]


def create_class_map(model: Predictor, turns: Sequence[Utterance], entries: Sequence[str]) -> ClassMap:
    """Combines `entries`, such as `calm=neutral`, with the `data.class_map` that `model` was trained with.

    An entry also renames the model's class of that name, unless its new name is empty or another entry maps a label to
    that class, as in a swap. Raises `UserError` for an invalid entry.
    """
    labels = sorted({turn.label for turn in turns if turn.label})
    parsed = parse_class_map(entries, list(dict.fromkeys([*labels, *model.classes])), _FLAG)
    changes = {casefold_name(str(old)): new or "" for old, new in parsed.items()}
    label_keys, target_keys = (set(map(casefold_name, names)) for names in (labels, changes.values()))
    if dropped := [name for name, new in changes.items() if not new and name not in label_keys]:
        raise UserError(
            f"{_FLAG} leaves {quote_text(dropped[0])} unscored, but no row has that label. To keep the model from "
            "predicting it, merge it into another class, or give it the weight 0 in --prior."
        )
    merges = {old: new for old, new in changes.items() if new and old not in target_keys}
    output_names = tuple(merges.get(casefold_name(name), name) for name in model.classes)
    if len(set(output_names)) < min(len(model.classes), 2):
        raise UserError(f"{_FLAG} merges {format_list(model.classes)} into one class, {escape_name(output_names[0])}.")
    trained_pairs = (entry.partition("=") for entry in model.class_map)
    trained_changes = {casefold_name(old): merges.get(casefold_name(new), new) for old, _, new in trained_pairs}
    return ClassMap(model, trained_changes | changes, output_names)
