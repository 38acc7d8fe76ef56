"""Incremental prediction on one dialogue, a turn at a time."""

from emojax.batching.dialogues import get_dialogue_windows
from emojax.errors import UserError
from emojax.features.extraction import FeatureDataset, append_turns
from emojax.inference.inputs import TurnInput, parse_dialogue
from emojax.inference.pipeline import InferencePipeline
from emojax.inference.results import InferenceResult, Prediction
from emojax.scoring.priors import Prior


class LiveDialogue:
    """What `model.live()` returns. It retains the features of one window of turns, which bounds a turn's cost."""

    def __init__(self, model: InferencePipeline, prior: Prior | None, min_confidence: float | None) -> None:
        settings = model.network.settings
        if not settings.is_causal:
            config_name = settings.name if hasattr(settings, "context") else "dialogue"
            raise UserError(
                "This model reads later turns too, so its predictions would change as turns are added. "
                f"Train a causal one with --config={config_name} --config.model.context=past"
            )
        model.check_options(prior, min_confidence)
        self._model, self._prior, self._min_confidence = model, prior, min_confidence
        self._window: FeatureDataset | None = None

    def add(self, turn: TurnInput) -> Prediction:
        """The prediction for `turn`, equal to `predict` on the dialogue so far. A turn that raises is not added."""
        turns = parse_dialogue([turn])
        new_turn, diagnostics = self._model.extract_features(turns, cache_transcripts=False)
        if diagnostics.errors:
            raise UserError(diagnostics.errors[0])
        window = self._advance_window(new_turn)
        probabilities = self._model.run_network(window, [range(len(window.turns))], self._prior)[-1:]
        self._model.clear_whole_recordings(turns, new_turn, diagnostics, probabilities, self._prior)
        self._window = window if self._model.network.settings.uses_context else None
        result = InferenceResult(probabilities, diagnostics, truncated_turns=new_turn.truncated)
        return self._model.build_predictions(result, self._min_confidence)[0]

    def _advance_window(self, new_turn: FeatureDataset) -> FeatureDataset:
        """The window that ends with `new_turn`."""
        if self._window is None:
            return new_turn
        turn_count = len(self._window.turns)
        extended = append_turns(self._window, range(turn_count), new_turn)
        *_, last_window = get_dialogue_windows(extended, range(turn_count + 1), is_causal=True)
        return append_turns(self._window, last_window.input_range[:-1], new_turn)
