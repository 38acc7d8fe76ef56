"""Tensors from the format that PyTorch wrote before version 1.6, read without PyTorch and without running the file.

The file is five pickles (a magic number, a version, system information, the saved object, and the keys of its
storages) and then each storage as an element count and raw data.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from emojax.errors import UserError

_LEGACY_HEADER = pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2)
_ZIP_HEADER = b"PK\x03\x04"


class _StorageSpec(NamedTuple):
    dtype: str
    key: str
    offset: int


class _TensorSpec(NamedTuple):
    storage: _StorageSpec
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _rebuild_tensor(
    storage: _StorageSpec, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> _TensorSpec:
    return _TensorSpec(storage, offset, shape, strides)


_ALLOWED_GLOBALS = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.HalfStorage": "<f2",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    "torch.LongStorage": "<i8",
}
"""The allow-list of globals, and the replacement for each. Nothing is imported."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self.path, self.dtypes = path, dict[str, str]()

    def find_class(self, module: str, name: str) -> Any:
        if (qualified := f"{module}.{name}") not in _ALLOWED_GLOBALS:
            raise UserError(
                f"{self.path} refers to {qualified[:100]!r}, which is not allowed: emojax reads only tensors. "
                "Use a file that holds a model's state_dict and nothing else."
            )
        return _ALLOWED_GLOBALS[qualified]

    def persistent_load(self, persistent_id: Any) -> _StorageSpec:
        _, dtype, key, _device, _count, view = persistent_id
        self.dtypes[key] = dtype
        # Before version 0.4 a storage could be a view of another.
        return _StorageSpec(dtype, key, view[1] if view else 0)


def read_tensors(path: Path, entry: str = "") -> dict[str, np.ndarray]:
    """The tensors of a saved `state_dict`, as read-only memory-mapped views. Raises UserError for any other file.

    `entry` is the key of the `state_dict` in a training checkpoint.
    """
    try:
        with path.open("rb") as file:
            header = file.read(len(_LEGACY_HEADER))
            if header.startswith(_ZIP_HEADER):
                raise UserError(
                    f"{path} is a zip archive, as PyTorch has written since version 1.6, and emojax reads the older "
                    "format. Use the published file, or save with _use_new_zipfile_serialization=False."
                )
            if header != _LEGACY_HEADER:
                raise UserError(f"{path} is not a PyTorch file: it starts with {header!r}. Download it again.")
            return _read_body(file, path, entry)
    except UserError:
        raise
    except Exception as error:  # Corrupt pickles raise errors of almost any kind.
        raise UserError(f"{path} is truncated or corrupt ({error}). Download it again.") from error


def _read_body(file: IO[bytes], path: Path, entry: str) -> dict[str, np.ndarray]:
    _Unpickler(file, path).load()  # System information. The data is little-endian regardless.
    unpickler = _Unpickler(file, path)
    saved_object, keys = unpickler.load(), _Unpickler(file, path).load()
    state_dict = saved_object[entry] if entry else saved_object
    if not isinstance(state_dict, dict) or not all(isinstance(tensor, _TensorSpec) for tensor in state_dict.values()):
        raise UserError(f"{path} holds more than named tensors. Use a file that holds a model's state_dict alone.")
    position, storages = file.tell(), {}
    content = np.memmap(path, mode="r")
    for key in keys:
        count = int(np.frombuffer(content, "<u8", 1, position)[0])
        storages[key] = np.frombuffer(content, unpickler.dtypes[key], count, position + 8)
        position += 8 + storages[key].nbytes
    return {name: _make_view(tensor, storages[tensor.storage.key]) for name, tensor in state_dict.items()}


def _make_view(tensor: _TensorSpec, storage: np.ndarray) -> np.ndarray:
    item_size = storage.itemsize
    offset = item_size * (tensor.storage.offset + tensor.offset)
    strides = [item_size * stride for stride in tensor.strides]
    view = np.ndarray(tensor.shape, storage.dtype, storage, offset, strides)  # Unlike as_strided, this checks bounds.
    if view.size > storage.size:
        raise ValueError("a tensor is larger than its storage")
    return view
