"""Exports a model's packing, network and calibration as one StableHLO program with symbolic sizes."""

import gc
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from emojax.artifacts.run_files import check_not_run_result
from emojax.corpora import Utterance, group_dialogues, read_turns
from emojax.errors import UserError
from emojax.hashing import compute_file_sha256
from emojax.inference.export.signature import (
    PLATFORMS,
    SIGNATURE_FORMAT,
    build_signature,
    get_array_specs,
    get_lengths_specs,
    get_vocabulary_size,
    program_inputs,
)
from emojax.inference.predictor import Predictor
from emojax.inference.saved_model import find_export_source, load_model
from emojax.models.inputs import TURNS, Batch
from emojax.nn.kernel_path import use_kernel_path
from emojax.nn.packing import PADDING, Packing
from emojax.paths import get_bundled_path
from emojax.runtime.compilation import override_jax_config
from emojax.scoring.priors import Prior
from emojax.storage.atomic import write_atomically
from emojax.storage.replacement import check_output

log = logging.getLogger("emojax")

MAX_PARAM_BYTES = 2 * 10**9
"""A flatbuffer is limited to 2 GiB."""
MAX_LANES = 16
PROBABILITY_TOLERANCE = {"float32": 1e-4, "bfloat16": 1e-2}
"""The program and the predictor sum in different orders, so bfloat16 rounds some operands differently."""
VERIFICATION_TURN_COUNTS = (1,), (2, 1), (9, 1, 6, 4)
"""The number of turns in each dialogue of each input of `verify_program`."""


def write_program(
    model_dir: str | Path, output: str | Path, prior: Prior | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Exports a saved model to the file `output`. Returns the signature, which is also written to `output` + ".json".

    `prior` is built into the program. Raises `UserError`, and writes nothing, if the model is too large, if the program
    fails verification, or without `overwrite` if either file exists and is not an earlier export.
    """
    output = Path(output).expanduser()
    directory, signature_path = find_export_source(model_dir, output), Path(f"{output}.json")
    _check_outputs(output, signature_path, list(directory.iterdir()), overwrite)
    model = load_model(directory)
    signature = build_signature(model, prior)
    if (param_bytes := sum(param.nbytes for param in model.params.values())) > MAX_PARAM_BYTES:
        raise UserError(
            f"The model's weights take {param_bytes / 1e9:.1f} GB, and a program holds at most "
            f"{MAX_PARAM_BYTES / 1e9:g} GB. Use --self-contained."
        )
    with write_atomically(output) as staged_program, write_atomically(signature_path) as staged_signature:
        log.info("Exporting the program, and checking it against the model.")
        staged_program.write_bytes(export_program(model, prior).serialize())
        program = jax.export.deserialize(bytearray(staged_program.read_bytes()))
        signature["sha256"] = compute_file_sha256(staged_program)
        signature["largest_difference"] = verify_program(program, model, prior)
        staged_signature.write_text(json.dumps(signature, indent=2) + "\n")
    log.info("Wrote %s (%.1f MB), and its signature %s.", output, output.stat().st_size / 1e6, signature_path)
    return signature


def export_program(model: Predictor, prior: Prior | None) -> jax.export.Exported:
    scope = jax.export.SymbolicScope()
    shapes = {
        name: jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(map(str, spec.shape)), scope=scope), spec.dtype)
        for name, spec in get_array_specs(model).items()
    }
    # Tracebacks would embed local source paths in every operation, and the accelerator kernels need static sizes.
    with override_jax_config("jax_traceback_in_locations_limit", 0), use_kernel_path("cpu"):
        return jax.export.export(jax.jit(partial(_compute_outputs, model, prior)), platforms=PLATFORMS)(shapes)


def verify_program(program: jax.export.Exported, model: Predictor, prior: Prior | None) -> float:
    """The largest difference from the model's probabilities on the bundled samples.

    Raises `UserError` if it exceeds `PROBABILITY_TOLERANCE`.
    """
    differences = []
    with _suppress_warnings():
        if model.features.needs_enrolment(model.network.settings):
            model = model.enrolled(_list_sample_clips())
        for dialogues in _generate_sample_inputs("audio" in model.network.settings.modalities):
            inputs = program_inputs(model, dialogues)
            actual = inputs.probabilities(_run_uncached(program, inputs.arrays))
            predictions = model.predict_many(dialogues, prior)
            expected = [list(turn.probabilities.values()) for dialogue in predictions for turn in dialogue]
            differences.append(np.abs(actual - expected).max())
    max_difference, tolerance = float(np.max(differences)), PROBABILITY_TOLERANCE[model.network.precision]
    if not max_difference <= tolerance:
        raise UserError(
            f"The exported program's probabilities differ from the model's by {max_difference:.2g}, and the tolerance "
            f"is {tolerance:g}. Nothing was written. Use --self-contained, or try another version of JAX."
        )
    return max_difference


def _compute_outputs(model: Predictor, prior: Prior | None, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """NaN for padding turns, and for all turns if `inputs` violate a constraint, because a program cannot raise."""
    batch, is_valid = _build_batch(model, inputs)
    with np.errstate(divide="ignore"):  # The prior adds a constant to the scaled logits, which zero logits isolate.
        prior_probabilities = model.priors.compute_probabilities(np.zeros((1, len(model.classes))), prior)
        logit_offsets = np.log(prior_probabilities).astype(np.float32)
    # A copy through NumPy drops the predictor's mesh, which the program would otherwise require of its caller.
    params = jax.tree.map(lambda param: jnp.asarray(np.asarray(param)), model.params)
    logits = model.network(params, batch) / model.priors.temperature + logit_offsets
    outputs = {"logits": logits, "probabilities": jax.nn.softmax(logits)}
    # Masked after the softmax: on a CPU, XLA can compile the softmax of a constant NaN to uninitialised memory.
    mask = is_valid & (batch.levels[TURNS].segment_ids != PADDING)
    return {name: jnp.where(mask[:, None], output, jnp.nan) for name, output in outputs.items()}


def _build_batch(model: Predictor, inputs: Mapping[str, Array]) -> tuple[Batch, Bool[Array, ""]]:
    """The packed batch, and whether `inputs` satisfy the signature's constraints."""
    specs = get_lengths_specs(model)
    row_counts = {stream.level: inputs[stream.name].shape[0] for stream in model.streams}
    row_counts[TURNS] = next(inputs[spec.name].shape[0] for spec in specs if spec.level != TURNS)
    levels = {TURNS: _pack_consecutively(jnp.ones(row_counts[TURNS], jnp.int32), row_counts[TURNS])}
    checks: list[Array] = []
    for spec in specs:
        lengths = inputs[spec.name]
        is_valid = ((lengths >= 0) & (lengths <= spec.max_length)).all() & (lengths.sum() <= row_counts[spec.level])
        levels[spec.level] = _pack_consecutively(jnp.where(is_valid, lengths, 0), row_counts[spec.level])
        checks.append(is_valid)
        if spec.max_dialogue_rows:
            dialogue_count = inputs["turns_per_dialogue"].shape[0]
            dialogue_rows = jax.ops.segment_sum(lengths, levels[TURNS].segment_ids, dialogue_count)
            checks.append(dialogue_rows.max() <= spec.max_dialogue_rows)
    streams: dict[str, Any] = {}
    for stream in model.streams:
        rows, mask = inputs[stream.name], levels[stream.level].segment_ids != PADDING
        has_ids = rows.ndim == 1
        streams[stream.name] = rows = jnp.where(mask if has_ids else mask[:, None], rows, 0)
        checks.append(((rows >= 0) & (rows < get_vocabulary_size(stream)) if has_ids else jnp.isfinite(rows)).all())
    return Batch(streams, levels), jnp.stack(checks).all()


def _pack_consecutively(lengths: Int[Array, " sequences"], row_count: int) -> Packing:
    """As `pack_sequences`, but each lane is a run of consecutive sequences, which needs no loop."""
    ends, row_indices = jnp.cumsum(lengths), jnp.arange(row_count)
    lane_count, total_length = jax.core.min_dim(lengths.size, MAX_LANES), lengths.sum()
    segment_ids = jnp.cumsum(jnp.zeros(row_count, jnp.int32).at[ends].add(1, mode="drop"))
    lane_lengths = jax.ops.segment_sum(lengths, (ends - lengths) // (total_length // lane_count + 1), lane_count)
    segment_ids = jnp.where(row_indices < total_length, segment_ids, PADDING)
    return Packing(segment_ids, row_indices, lane_lengths, max_length=row_count)


def _check_outputs(program_path: Path, signature_path: Path, inputs: list[Path], overwrite: bool) -> None:
    """An earlier program is recognised by the checksum in its signature."""
    if program_path.is_dir():
        raise UserError(
            f"{program_path} is a directory. Name a file for the program, or add --self-contained to write a directory."
        )

    def is_program(path: Path) -> bool:
        return json.loads(signature_path.read_bytes())["sha256"] == compute_file_sha256(path)

    def is_signature(path: Path) -> bool:
        return json.loads(path.read_bytes())["format"] == SIGNATURE_FORMAT

    for path, is_earlier_output in (program_path, is_program), (signature_path, is_signature):
        check_not_run_result(path)
        check_output(path, is_earlier_output, inputs, overwrite)


def _run_uncached(program: jax.export.Exported, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each shape's executable contains a copy of the parameters, so none is cached, in memory or on disk."""
    gc.collect()
    with override_jax_config("jax_persistent_cache_min_compile_time_secs", float("inf")):
        return jax.device_get(jax.jit(lambda inputs: program.call(inputs))(arrays))


def _generate_sample_inputs(with_audio: bool) -> Iterator[list[list[Utterance]]]:
    """Every turn has text, so that no speech recogniser is needed."""
    turns = read_turns(get_bundled_path("data/sample/dialogues.csv")).turns
    dialogues, clips = iter(group_dialogues(turns)), cycle(_list_sample_clips() if with_audio else [Utterance()])
    for turn_counts in VERIFICATION_TURN_COUNTS:
        yield [
            [replace(next(clips), text=turns[index].text) for index in next(dialogues)[:turn_count]]
            for turn_count in turn_counts
        ]


def _list_sample_clips() -> list[Utterance]:
    return [Utterance(audio=path, start=0) for path in sorted(get_bundled_path("data/speech_sample/clips").iterdir())]


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Warnings about the bundled samples, such as truncation, are irrelevant to the user."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
