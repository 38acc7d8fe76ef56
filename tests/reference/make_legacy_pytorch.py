"""Writes legacy_pytorch.bin. It needs PyTorch: python tests/reference/make_legacy_pytorch.py"""

from pathlib import Path

import torch

numbers = torch.arange(24, dtype=torch.float32) / 4
state = torch.nn.BatchNorm1d(2).state_dict()  # A real state_dict, with its metadata and a counter of no dimensions.
state |= {
    "matrix": numbers.reshape(4, 6),
    "transposed": numbers.reshape(4, 6).T,
    "part": numbers[5:17:3],
    "half": numbers[:3].half(),
    "double": numbers[:3].double(),
    "parameter": torch.nn.Parameter(numbers[:5] + 1),
    "empty": torch.zeros(0, 3),
}
torch.save(state, Path(__file__).with_name("legacy_pytorch.bin"), _use_new_zipfile_serialization=False)
