"""Send what the savers write to stand-ins, and show the observer what that is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import _passthrough_guard as guard


# The observer sets this. It gets the saved object, and whether that goes to a file.
on_save: Callable[[Any, bool], object] | None = None


def _wrap(
    owner: Any, name: str, index: int, keyword: str, convert: Callable[[Any], Any]
) -> None:
    """Pass one argument through ``convert``, whether it has a place or a name."""
    function = getattr(owner, name, None)
    if function is None:
        return

    @functools.wraps(function, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if len(args) > index:
            args = (*args[:index], convert(args[index]), *args[index + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = convert(kwargs[keyword])
        return function(*args, **kwargs)

    setattr(owner, name, wrapped)


def _show(value: Any, is_file: bool = True) -> Any:
    if on_save is not None:
        on_save(value, is_file)
    return value


def _name_to_save(file: Any) -> Any:
    return guard.path_to_save(file) if isinstance(file, str) else file


def guard_torch(torch: Any) -> None:
    save = torch.save

    @functools.wraps(save)
    def guarded_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_file = not hasattr(f, "getbuffer")  # Pickling a tensor saves to memory.
        _show(obj, is_file)
        return save(obj, guard.path_to_save(f) if is_file else f, *args, **kwargs)

    torch.save = torch.serialization.save = guarded_save
    _wrap(torch.serialization, "load", 0, "f", guard.path_to_read)
    torch.load = torch.serialization.load
    for package in (torch.jit, torch.export):
        _wrap(package, "save", 1, "f", guard.path_to_save)
        _wrap(package, "load", 0, "f", guard.path_to_read)
    # Scripted and traced code saves itself through these, and so does torch.package.
    for kind, method in (
        ("ScriptModule", "save"),
        ("ScriptModule", "_save_for_mobile"),
        ("ScriptFunction", "save"),
        ("PyTorchFileWriter", "__init__"),
    ):
        _wrap(getattr(torch._C, kind, None), method, 1, "filename", _name_to_save)
    _wrap(torch._C.PyTorchFileReader, "__init__", 1, "filename", guard.path_to_read)


def guard_safetensors(safetensors: Any) -> None:
    _wrap(safetensors, "serialize_file", 1, "filename", guard.path_to_save)
    _wrap(safetensors, "safe_open", 0, "filename", guard.path_to_read)


def guard_safetensors_torch(module: Any) -> None:
    _wrap(module, "save_file", 0, "tensors", _show)


def guard_dcp(saver: Any) -> None:
    """DCP writes through Python, so the guard only has to know that it does."""

    def announce(state_dict: Any) -> Any:
        guard.has_saved = True
        _show(
            {
                k: v.state_dict() if hasattr(v, "state_dict") else v
                for k, v in state_dict.items()
            }
        )
        return state_dict

    for name in ("save", "async_save", "save_state_dict"):
        _wrap(saver, name, 0, "state_dict", announce)
