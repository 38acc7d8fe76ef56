"""Small models and data, for tests that train."""

import csv
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import safetensors.numpy
from tensorboardX.proto.event_pb2 import Event

from emojax.paths import get_bundled_path
from emojax.training import dispatch

TINY_TEXT = {
    "model.word_hidden": 16,
    "model.dialogue_hidden": 16,
    "features.embedding_width": 16,
    "train.epochs": 3,
    "train.learning_rate": 0.02,
}
TINY_SPEECH = {
    "model.first_hidden": 16,
    "model.second_hidden": 8,
    "model.head": 16,
    "features.embedding_width": 8,
    "features.max_seconds": 1.2,
    "features.detect_speech": False,  # The clips are tones.
    "train.epochs": 6,
    "train.batch_size": 16,
    "train.learning_rate": 0.02,
}


def format_override_flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def build_command(name, *arguments):
    return [sys.executable, "-m", f"emojax.{name}", *map(str, arguments)]


def run_in_subprocess(name, *arguments, **environment):
    result = subprocess.run(
        build_command(name, *arguments), capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_sample_rows():
    return read_rows(get_bundled_path("data/sample/dialogues.csv"))


def parse_probabilities(rows):
    return np.array([[float(value) for name, value in row.items() if name.startswith("p_")] for row in rows])


def read_run_weights(run_directory):
    return safetensors.numpy.load_file(run_directory / "model" / "weights.safetensors")


def have_equal_weights(first, second):
    first, second = read_run_weights(first), read_run_weights(second)
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def read_run_record(run_directory):
    return json.loads((run_directory / "run.json").read_text())


def read_logged_scalars(run_directory, tag):
    """Returns the step and value of each TensorBoard scalar with this tag."""
    content, scalars = b"".join(file.read_bytes() for file in sorted(run_directory.glob("events.out.tfevents.*"))), []
    while content:
        size = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        scalars += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return scalars


@contextmanager
def call_before_step(step, action):
    """Calls `action` before each step request that starts at `step` or later."""
    run_steps = dispatch.run_steps_sequentially

    def run_with_action(request):
        if request.steps.start >= step:
            action()
        return run_steps(request)

    with mock.patch.object(dispatch, "run_steps_sequentially", run_with_action):
        yield


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


def mark_unfinished(run_directory):
    """Simulates a kill before the results were written, so that the same command reads its checkpoints."""
    record = read_run_record(run_directory)
    (run_directory / "run.json").write_text(json.dumps({key: record[key] for key in ("format_version", "identity")}))


def read_files_below(directory):
    """Returns each file's content and modification time."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}
