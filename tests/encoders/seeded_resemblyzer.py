"""A speaker encoder with seeded weights, so that the quick tests download nothing."""

import hashlib
import zipfile
from dataclasses import replace

import numpy as np

from emojax.encoders.resemblyzer import MEL_BINS, weights
from tests.encoders.seeded_features import write_legacy_pytorch


def create_tensors(hidden=256):
    shapes = {"linear.weight": (hidden, hidden), "linear.bias": (hidden,)}
    for layer, input_width in enumerate((MEL_BINS, hidden, hidden)):
        for source, width in ("ih", input_width), ("hh", hidden):
            shapes[f"lstm.weight_{source}_l{layer}"] = 4 * hidden, width
            shapes[f"lstm.bias_{source}_l{layer}"] = (4 * hidden,)
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) / hidden**0.5 for name, shape in shapes.items()}


def write_checkpoint(directory):
    return write_legacy_pytorch(directory / "pretrained.pt", create_tensors(), "model_state")


def pin_checkpoint(monkeypatch, checkpoint):
    """Makes emojax accept `checkpoint` as the published one, and returns its path in the cache."""
    download = replace(weights._CHECKPOINT, sha256=hashlib.sha256(checkpoint.read_bytes()).hexdigest())
    monkeypatch.setattr(weights, "_CHECKPOINT", download)
    return download.path


def write_wheel(directory, checkpoint):
    """A wheel that pip takes for the makers' release. Like theirs, it requires PyTorch."""
    metadata = "Metadata-Version: 2.1\nName: Resemblyzer\nVersion: 0.1.4\nRequires-Dist: torch\n"
    with zipfile.ZipFile(directory / "resemblyzer-0.1.4-py3-none-any.whl", "w") as wheel:
        wheel.write(checkpoint, "resemblyzer/pretrained.pt")
        wheel.writestr("resemblyzer-0.1.4.dist-info/METADATA", metadata)
        wheel.writestr("resemblyzer-0.1.4.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
