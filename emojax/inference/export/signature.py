"""The interface of an exported program: its input arrays, how to build them, and their JSON description.

The inputs are each stream's rows, concatenated, and the lengths that divide those rows into turns and dialogues.
"""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import softmax

from emojax.batching.dialogues import MAX_TURNS, group_model_dialogues
from emojax.errors import UserError
from emojax.features.diagnostics import format_turn_errors, has_model_input
from emojax.features.speech.acoustics import ACOUSTIC_STATISTICS_FILE, Acoustics
from emojax.features.speech.descriptors import FRAMES_PER_SECOND
from emojax.features.speech.speech_states import SPEECH_STATISTICS_FILE, SpeechStates
from emojax.features.stream import Stream
from emojax.features.text.dialogue_tokens import DialogueTokens
from emojax.features.text.text_states import TextStates
from emojax.features.text.words import VOCABULARY_FILE, FrozenWords, LearnedWords
from emojax.inference.forward import average_by_turn, split_into_windows
from emojax.inference.inputs import TurnInput, parse_dialogues
from emojax.inference.predictor import Predictor
from emojax.models.inputs import TURNS
from emojax.nn.ragged import pad_groups
from emojax.scoring.priors import Prior

SIGNATURE_FORMAT = "emojax program 1"
PLATFORMS = "cpu", "cuda", "tpu"


class LengthsSpec(NamedTuple):
    """An input that gives each sequence's number of rows at `level`."""

    level: str
    max_length: int
    max_dialogue_rows: int = 0
    """Zero for no limit."""

    @property
    def sequence_kind(self) -> str:
        return "dialogue" if self.level == TURNS else "turn"

    @property
    def name(self) -> str:
        return f"{self.level}_per_{self.sequence_kind}"


class ArraySpec(NamedTuple):
    dtype: np.dtype
    shape: tuple[str | int, ...]
    """The first dimension is symbolic."""


class ProgramInputs(NamedTuple):
    arrays: dict[str, np.ndarray]
    """The program's argument."""
    turn_of_row: Int[np.ndarray, " rows"]
    """Each output row's turn index, or -1 for padding and for rows that are only context."""
    has_input: Bool[np.ndarray, " turns"]

    def probabilities(self, outputs: Mapping[str, Any]) -> Float[np.ndarray, "turns classes"]:
        """A row for each turn, in order, of NaN if it has no speech and no text. A turn's windows are averaged."""
        probabilities = softmax(average_by_turn(np.asarray(outputs["logits"]), self.turn_of_row), axis=1)
        return np.where(self.has_input[:, None], probabilities, np.nan)


def program_inputs(model: Predictor, dialogues: Iterable[Iterable[TurnInput]]) -> ProgramInputs:
    """Runs the stages of `predict_many` before the network. Raises `UserError` if any turn is unreadable."""
    turns = [turn for dialogue in parse_dialogues(dialogues) for turn in dialogue]
    if not turns:
        raise UserError("An exported program needs at least one turn.")
    dialogue_indices = group_model_dialogues(turns, model.network.settings)
    dataset, diagnostics = model.extract_features(turns, model.cache_transcripts)
    if diagnostics.errors:
        raise UserError(f"Some turns cannot be read:\n{format_turn_errors(turns, diagnostics.errors)}")
    windows, turn_of_row = split_into_windows(dataset, dialogue_indices, model.network.settings.is_causal)
    window_indices = range(len(windows))
    lengths = windows.get_lengths(window_indices)
    arrays = {spec.name: lengths[spec.level].astype(np.int32) for spec in get_lengths_specs(model)}
    arrays |= {stream.name: windows.encode_stream(stream, window_indices) for stream in model.streams}
    padded_arrays = {name: _pad_rows(array) for name, array in arrays.items()}
    return ProgramInputs(padded_arrays, _pad_rows(turn_of_row + 1) - 1, has_model_input(dataset))


def get_lengths_specs(model: Predictor) -> list[LengthsSpec]:
    """A model without dialogue context has no `turns_per_dialogue`."""
    uses_context = model.network.settings.uses_context
    specs = {TURNS: LengthsSpec(TURNS, MAX_TURNS)} if uses_context else {}
    for stream in model.streams:
        if stream.level != TURNS:
            spec = LengthsSpec(stream.level, stream.max_rows, stream.max_dialogue_rows * uses_context)
            specs.setdefault(stream.level, spec)
    return list(specs.values())


def get_array_specs(model: Predictor) -> dict[str, ArraySpec]:
    """Every input by name, in the program's order."""
    specs = {spec.name: ArraySpec(np.dtype(np.int32), (f"{spec.sequence_kind}s",)) for spec in get_lengths_specs(model)}
    for stream in model.streams:
        no_rows = stream.encode([])
        specs[stream.name] = ArraySpec(no_rows.dtype, (stream.level, *no_rows.shape[1:]))
    return dict(sorted(specs.items()))


def get_vocabulary_size(stream: Stream) -> int:
    """The number of embeddings for a stream of token ids."""
    input_spec = stream.get_input_spec()
    return input_spec.vocabulary or input_spec.encoder.vocab_size


def build_signature(model: Predictor, prior: Prior | None) -> dict[str, Any]:
    """The JSON description of the program, for callers that do not have emojax."""
    array_specs, class_prior = get_array_specs(model), model.priors.resolve_prior(prior)
    details = {spec.name: _describe_lengths(spec) for spec in get_lengths_specs(model)}
    details |= {stream.name: _describe_stream(stream, array_specs[stream.name]) for stream in model.streams}
    output_spec = {"dtype": "float32", "shape": [TURNS, len(model.classes)]}
    return {
        "format": SIGNATURE_FORMAT,
        "versions": {name: version(name) for name in ("emojax", "jax")},
        "platforms": list(PLATFORMS),
        "architecture": model.network.settings.name,
        "precision": model.network.precision,
        "classes": list(model.classes),
        "prior": (class_prior / class_prior.sum()).tolist(),
        "temperature": model.priors.temperature,
        "inputs": {
            name: {"dtype": spec.dtype.name, "shape": list(spec.shape)} | details[name]
            for name, spec in array_specs.items()
        },
        "outputs": {
            "logits": output_spec | {"holds": "Calibrated logits, whose softmax is the probabilities."},
            "probabilities": output_spec | {"holds": "Each turn's probability of each class."},
        },
        "padding": "Every size is at least 1. Rows beyond the sum of the lengths are ignored.",
        "errors": "If an input violates a constraint, every output is NaN.",
    }


def _pad_rows(rows: np.ndarray) -> np.ndarray:
    """Pads to a power of two, because JAX compiles the program for each new size."""
    return pad_groups(rows, np.array([len(rows)]), 1 << max(len(rows) - 1, 0).bit_length())


def _describe_lengths(spec: LengthsSpec) -> dict[str, Any]:
    constraints = [f"0 <= value <= {spec.max_length}", f"sum <= {spec.level}"]
    if spec.max_dialogue_rows:
        constraints.append(f"sum over each dialogue <= {spec.max_dialogue_rows}")
    return {"holds": f"The number of {spec.level} in each {spec.sequence_kind}.", "constraints": constraints}


def _describe_stream(stream: Stream, spec: ArraySpec) -> dict[str, Any]:
    constraint = f"0 <= value < {get_vocabulary_size(stream)}" if len(spec.shape) == 1 else "finite"
    details: dict[str, Any] = {"holds": _describe_content(stream), "constraints": [constraint]}
    if source := stream.get_references():
        details["source"] = source
    if isinstance(stream, DialogueTokens):
        details["marks"] = {
            "opening": stream.tokenizer.bos_token_id,
            "separator": stream.tokenizer.sep_token_id,
            "letters": stream.speaker_token_ids,
            "colon": stream.colon_token_id,
        }
    return details


def _describe_content(stream: Stream) -> str:
    """File names are relative to the saved model."""
    row_kind = stream.level.removesuffix("s")
    match stream:
        case LearnedWords():
            return f"Each word's 1-based index in the list in {VOCABULARY_FILE}, or 0 if it is absent."
        case FrozenWords():
            return "Each word's GloVe vector at unit length, or zeros if it has none."
        case DialogueTokens():
            return "For each turn: the opening or a separator, the speaker's letter, a colon, and the text's token ids."
        case Acoustics():
            source = "the speaker's neutral speech" if stream.by_speaker else ACOUSTIC_STATISTICS_FILE
            return f"{FRAMES_PER_SECOND} frames per second of the {stream.name} descriptors, as z-scores by {source}."
        case SpeechStates() if stream.is_fine_tuned:
            return "The output of the speech encoder's frozen layers, which is the input of its fine-tuned layers."
        case SpeechStates():
            return f"The speech encoder's selected layers for the speech, as z-scores by {SPEECH_STATISTICS_FILE}."
        case TextStates():
            return f"The frozen text encoder's vector for each {row_kind}, as z-scores by {stream.name}.safetensors."
    return f"The frozen {stream.name} encoder's vector for each {row_kind}."
