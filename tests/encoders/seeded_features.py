"""Seeded ELMo and DeepMoji weights of any width, in their publishers' file formats."""

import json
import pickle
import struct

import h5py
import numpy as np

from emojax.features.text.deepmoji import DeepMoji
from emojax.features.text.elmo import Elmo

FULL_ELMO = {
    "character_width": 16,
    "filters": list(enumerate((32, 32, 64, 128, 256, 512, 1024), start=1)),
    "hidden": 4096,
    "width": 512,
}
FULL_DEEPMOJI = {"size": 50_000, "width": 256, "hidden": 512}
SPECIAL_TOKENS = [f"CUSTOM_{name}" for name in ("MASK", "UNKNOWN", "AT", "URL", "NUMBER", "BREAK")]
COMMON_TOKENS = [*".,!?", "!!", ":)", "i", "you", "we", "it", "the", "a", "so", "no", "oh", "won", "love", "sorry"]


def write_elmo(directory, *, character_width=3, filters=((1, 2), (3, 4)), hidden=8, width=4, clip=3.0, seed=0):
    """Writes both files under their published names, and returns the path of the weights."""
    features = sum(count for _, count in filters)
    shapes = {"char_embed": (261, character_width), "CNN_proj/W_proj": (features, width), "CNN_proj/b_proj": (width,)}
    for index, (kernel_size, count) in enumerate(filters):
        shapes |= {f"CNN/W_cnn_{index}": (1, kernel_size, character_width, count), f"CNN/b_cnn_{index}": (count,)}
    for index in (0, 1):
        for part in ("carry", "transform"):
            shapes |= {f"CNN_high_{index}/W_{part}": (features, features), f"CNN_high_{index}/b_{part}": (features,)}
        for direction in (0, 1):
            cell = f"RNN_{direction}/RNN/MultiRNNCell/Cell{index}/LSTMCell"
            shapes |= {f"{cell}/W_0": (2 * width, 4 * hidden), f"{cell}/B": (4 * hidden,)}
            shapes |= {f"{cell}/W_P_0": (hidden, width)}
    directory.mkdir(parents=True, exist_ok=True)
    path, rng = directory / Elmo.pretrained_source.weights.filename, np.random.default_rng(seed)
    with h5py.File(path, "w") as file:
        for name, shape in shapes.items():
            inputs = 1 if name == "char_embed" else int(np.prod(shape[:-1]))
            file[name] = (rng.random(shape, np.float32) - 0.5) * (4 / inputs**0.5)
    cnn = {"activation": "relu", "embedding": {"dim": character_width}, "filters": filters, "n_highway": 2}
    lstm = {"use_skip_connections": True, "n_layers": 2, "dim": hidden, "projection_dim": width}
    options = {
        "char_cnn": cnn | {"n_characters": 262, "max_characters_per_token": 50},
        "lstm": lstm | {"cell_clip": clip, "proj_clip": clip / 2},
    }
    (directory / Elmo.pretrained_source.config_file.filename).write_text(json.dumps(options))
    return path


def write_deepmoji(directory, *, size=32, width=4, hidden=3, seed=0):
    """At full size and with seed 0, these are the weights behind tests/reference/deepmoji.npz."""
    shapes = {"embed.weight": (size, width), "attention_layer.attention_vector": (4 * hidden + width,)}
    for layer, inputs in enumerate((width, 2 * hidden)):
        for name, columns in {"weight_ih": [inputs], "weight_hh": [hidden], "bias_ih": [], "bias_hh": []}.items():
            shapes |= {f"lstm_{layer}.{name}_l0{suffix}": (4 * hidden, *columns) for suffix in ("", "_reverse")}
    tensors = {
        name: np.random.RandomState(seed + index).uniform(-1, 1, shapes[name]).astype("float32")
        * (1 if name == "embed.weight" else 0.125)
        for index, name in enumerate(sorted(shapes))
    }
    tensors["output_layer.0.weight"] = np.zeros((64, 4 * hidden + width), "float32")
    directory.mkdir(parents=True, exist_ok=True)
    tokens = [*SPECIAL_TOKENS, *COMMON_TOKENS, *(f"unused{index}" for index in range(size))][:size]
    (directory / "vocabulary.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return write_legacy_pytorch(directory / DeepMoji.pretrained_source.weights.filename, tensors)


def write_legacy_pytorch(path, tensors, entry=""):
    """As PyTorch did in 2017, when torchMoji appeared. Here every tensor's storage is a view of one shared storage."""
    values = np.concatenate([tensor.ravel() for tensor in tensors.values()])
    state_dict, offset = b"ccollections\nOrderedDict\n" + pickle.EMPTY_TUPLE + pickle.REDUCE, 0
    for name, tensor in tensors.items():
        storage = _pickle_values("storage") + b"ctorch\nFloatStorage\n"
        storage += _pickle_values("shared", "cpu", values.size, (name, offset, tensor.size))
        layout = _pickle_values(0, tensor.shape, tuple(stride // 4 for stride in tensor.strides))
        arguments = _pickle_tuple(_pickle_tuple(storage) + pickle.BINPERSID + layout)
        state_dict += (
            _pickle_values(name) + b"ctorch._utils\n_rebuild_tensor\n" + arguments + pickle.REDUCE + pickle.SETITEM
        )
        offset += tensor.size
    if entry:
        state_dict = pickle.EMPTY_DICT + _pickle_values(entry) + state_dict + pickle.SETITEM
    stored = pickle.dumps(["shared"], 2) + struct.pack("<q", values.size) + values.tobytes()
    path.write_bytes(make_legacy_header() + pickle.PROTO + b"\2" + state_dict + pickle.STOP + stored)
    return path


def make_legacy_header():
    system_info = {"protocol_version": 1001, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
    return b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, system_info))


def _pickle_values(*values):
    return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)


def _pickle_tuple(opcodes):
    return pickle.MARK + opcodes + pickle.TUPLE
