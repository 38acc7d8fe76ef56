"""What the speech front end costs in bulk prediction, and what unseen positions do to a run's validation score.

python -m benchmarks.front_end RUN_DIRECTORY
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

import emojax
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_interleaved
from emojax.config.loading import load_config
from emojax.corpora.utterance import Utterance
from emojax.encoders.whisper import model as whisper
from emojax.encoders.whisper.embedding import STATES_PER_SECOND
from emojax.scoring.metrics import compute_metrics, get_class_ids, get_predicted_ids
from emojax.training.data import prepare_data


def measure_overhead(run: Path, turns: Sequence[Utterance], round_count: int) -> None:
    """The baseline only trims silence."""
    models, dialogues = (emojax.load(run), emojax.load(run, all_sounds=True)), [[turn] for turn in turns]
    seconds = time_interleaved(round_count, *(partial(model.predict_many, dialogues) for model in models))
    print_header("clips", "seconds", "without the detector", "ratio (range)")
    print_row(len(turns), *np.median(seconds, axis=1).round(2), format_ratio(*seconds))


def measure_position_offsets(run: Path, turns: Sequence[Utterance], offsets_seconds: Sequence[float]) -> None:
    """Only the position embeddings change: each clip is encoded as if it began that late in a long input."""
    model, embed = emojax.load(run), whisper._embed_packed
    labels = get_class_ids([turn.label for turn in turns], model.classes)

    def embed_shifted(offset: int, conv1: object, conv2: object, positions: nnx.Variable, *arrays: object) -> Array:
        return embed(conv1, conv2, nnx.Variable(jnp.roll(positions[...], -offset, axis=0)), *arrays)

    print_header("position offset, s", "UWA")
    for seconds in offsets_seconds:
        with mock.patch.object(whisper, "_embed_packed", partial(embed_shifted, round(seconds * STATES_PER_SECOND))):
            predicted = get_predicted_ids(emojax.load(run).compute_probabilities(turns).probabilities)
        print_row(seconds, f"{100 * compute_metrics(labels, predicted, model.classes)['uwa']:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="0 skips the timing")
    parser.add_argument("--timed-clips", type=int, default=80)
    parser.add_argument("--offsets", nargs="*", type=float, default=[0, 5, 10], metavar="SECONDS")
    flags = parser.parse_args()
    data = prepare_data(load_config(flags.run / "config.json"))
    turns = [data.corpus.turns[index] for index in data.get_turn_indices("validation")]
    if flags.rounds:
        measure_overhead(flags.run, turns[:: max(len(turns) // flags.timed_clips, 1)], flags.rounds)
    if flags.offsets:
        measure_position_offsets(flags.run, turns, flags.offsets)


if __name__ == "__main__":
    main()
