"""Guard the savers that write from compiled code, and show the observer each save."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import _passthrough_audit as audit
import _passthrough_guard as guard


Convert = Callable[[Any], AbstractContextManager[Any]]
# The observer sets this. It gets the saved object, and whether that goes to a file.
around_save: Callable[[Any, bool], AbstractContextManager[None]] | None = None


def _wrap(owner: Any, name: str, index: int, keyword: str, convert: Convert) -> None:
    """Make calls inside ``convert`` of one argument, which has a place or a name."""
    function = getattr(owner, name, None)
    if function is None:
        return

    @functools.wraps(function, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if len(args) > index:
                value = stack.enter_context(convert(args[index]))
                args = (*args[:index], value, *args[index + 1 :])
            elif keyword in kwargs:
                kwargs[keyword] = stack.enter_context(convert(kwargs[keyword]))
            return function(*args, **kwargs)

    setattr(owner, name, wrapped)


def _reading(path: Any) -> AbstractContextManager[Any]:
    return contextlib.nullcontext(guard.path_to_read(path))


@contextlib.contextmanager
def _showing(value: Any, is_file: bool = True) -> Iterator[Any]:
    # DCP calls torch.save for each of its parts.
    if around_save is None or audit.savers_running:
        yield value
    else:
        with around_save(value, is_file):
            yield value


def guard_torch(torch: Any) -> None:
    save = torch.save

    @functools.wraps(save)
    def guarded_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_file = not hasattr(f, "getbuffer")  # Pickling a tensor saves to memory.
        with _showing(obj, is_file), guard.saving(f) as target:
            return save(obj, target, *args, **kwargs)

    torch.save = torch.serialization.save = guarded_save
    _wrap(torch.serialization, "load", 0, "f", _reading)
    torch.load = torch.serialization.load
    for package in (torch.jit, torch.export):
        _wrap(package, "save", 1, "f", guard.saving)
        _wrap(package, "load", 0, "f", _reading)
    # Scripted and traced code saves itself through these, and so does torch.package.
    for kind, method in (
        ("ScriptModule", "save"),
        ("ScriptModule", "_save_for_mobile"),
        ("ScriptFunction", "save"),
        ("PyTorchFileWriter", "__init__"),
    ):
        _wrap(getattr(torch._C, kind, None), method, 1, "filename", guard.saving)
    _wrap(torch._C.PyTorchFileReader, "__init__", 1, "filename", _reading)


def guard_safetensors(safetensors: Any) -> None:
    _wrap(safetensors, "serialize_file", 1, "filename", guard.saving)
    _wrap(safetensors, "safe_open", 0, "filename", _reading)


def guard_safetensors_torch(module: Any) -> None:
    _wrap(module, "save_file", 0, "tensors", _showing)


def guard_tokenizers(tokenizers: Any) -> None:
    _wrap(tokenizers.Tokenizer, "save", 1, "path", guard.saving)


def guard_dcp(saver: Any) -> None:
    """DCP writes through Python, so the guard only has to know that it does."""

    def guarded(save: Any) -> Any:
        @functools.wraps(save)
        def guarded_save(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            shown = {
                key: value.state_dict() if hasattr(value, "state_dict") else value
                for key, value in state_dict.items()
            }
            with _showing(shown):
                audit.savers_running += 1
                try:
                    result = save(state_dict, *args, **kwargs)
                    # An asynchronous save is waited for, so that it has an end.
                    future = getattr(result, "upload_completion", result)
                    getattr(future, "result", lambda: None)()
                    return result
                finally:
                    audit.savers_running -= 1

        return guarded_save

    for name in filter(
        vars(saver).__contains__, ("save", "async_save", "save_state_dict")
    ):
        setattr(saver, name, guarded(getattr(saver, name)))
