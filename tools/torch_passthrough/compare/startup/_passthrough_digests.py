"""Short digests of tensors and of what holds them. No whole tensor is copied."""

from __future__ import annotations

import ctypes
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor


_CHUNK = 1 << 22
_MAX_DEPTH = 8  # A checkpoint may hold itself.


def _pieces(tensor: Any) -> Iterator[torch.Tensor]:
    if tensor.numel() <= _CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for part in tensor.split(max(1, len(tensor) * _CHUNK // tensor.numel())):
            yield from _pieces(part)


def _tensor_bytes(tensor: Any) -> Iterator[bytes]:
    if hasattr(tensor, "__tensor_flatten__"):  # DTensor, or a quantized subclass.
        for name in tensor.__tensor_flatten__()[0]:
            yield from _bytes(getattr(tensor, name))
    elif isinstance(tensor, FakeTensor):  # Reading its memory would crash.
        yield f"fake {tensor.dtype}".encode()
    elif hasattr(type(tensor), "local_shards"):
        yield from _bytes([shard.tensor for shard in tensor.local_shards()])
    elif torch.nn.parameter.is_lazy(tensor):
        yield b"lazy"
    elif tensor.is_nested:
        yield from _bytes(tensor.unbind())
    elif tensor.is_quantized:
        yield from _bytes(tensor.dequantize())
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        yield from _bytes([sparse.indices(), sparse.values()])
    else:
        yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
        # Sharding frees the storage of tensors that it keeps.
        if not tensor.is_meta and tensor.untyped_storage().size():
            for piece in _pieces(tensor.detach()):
                piece = piece.cpu().resolve_conj().resolve_neg().contiguous()
                yield ctypes.string_at(piece.data_ptr(), piece.nbytes)


def _bytes(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield from _tensor_bytes(value)
    elif isinstance(value, Mapping):
        # Keys are left out: they may be names, which the patch is meant to change.
        yield from _bytes(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _bytes(item)
    elif dataclasses.is_dataclass(value):
        yield from _bytes(
            [getattr(value, f.name, None) for f in dataclasses.fields(value)]
        )
    else:
        yield describe(value).encode()


def describe(value: Any) -> str:
    """A setting as text that is the same in every run, so with no address in it."""
    if type(value) is torch.Tensor and value.numel() == 1 and not value.is_meta:
        return repr(value.item())
    if isinstance(value, torch.Tensor):  # A sharded one may have no element here.
        return digest(value)
    if isinstance(value, (list, tuple)):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, str):
        return repr(value.replace("_orig_mod.", ""))
    if value is None or isinstance(value, (int, float, complex, torch.dtype)):
        return repr(value)
    return type(value).__name__


def digest(value: Any) -> str:
    state = hashlib.sha256()
    for chunk in _bytes(value):
        state.update(chunk)
    return state.hexdigest()[:16]


def clean_name(name: object) -> str:
    return ".".join(part for part in str(name).split(".") if part != "_orig_mod")


def saved_tensors(
    value: Any, name: str = "", depth: int = 0
) -> Iterator[tuple[str, str]]:
    """Yield the clean name and the digest of each tensor in a checkpoint."""
    if isinstance(value, torch.Tensor):
        yield name, digest(value)
    elif isinstance(value, torch.nn.Module):
        yield from saved_tensors(dict(value.named_parameters()), name, depth)
    elif isinstance(value, (Mapping, list, tuple)) and depth < _MAX_DEPTH:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from saved_tensors(item, f"{name}[{clean_name(key)!r}]", depth + 1)


def has_weights(value: Any, depth: int = 0) -> bool:
    """False for an optimizer's state and a generator's, which are often saved apart."""
    if isinstance(value, torch.Tensor):
        return value.dtype != torch.uint8
    if isinstance(value, Mapping):
        value = () if "param_groups" in value.keys() else list(value.values())
    if isinstance(value, (list, tuple)) and depth < _MAX_DEPTH:
        return any(has_weights(item, depth + 1) for item in value)
    return isinstance(value, torch.nn.Module)
