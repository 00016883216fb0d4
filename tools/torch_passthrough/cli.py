"""The ``torch-passthrough`` command. Each subcommand imports only what it needs."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__
from .errors import PassthroughError


_MODES = ("0", "load", "1")


def _complain(message: object) -> None:
    print(f"torch-passthrough: error: {message}", file=sys.stderr)


def _path(text: str) -> Path:
    """An unset shell variable gives an empty word, which would mean this folder."""
    if not text:
        raise PassthroughError("a path is empty. For the current folder, write a dot.")
    return Path(text)


def _run(args: argparse.Namespace) -> int:
    from .patching import overlay, switch, tree

    command: list[str] = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not command or not command[0]:
        args.parser.error("name a command, as in: run -- python train.py")
    folder = overlay.for_installed_torch(tree.root_for(command[0]), args.mode)
    if args.mode:
        os.environ[switch.VARIABLE] = args.mode
    if folder or "PYTHONPATH" in os.environ:  # It may have another torch's overlay.
        os.environ["PYTHONPATH"] = overlay.python_path(folder)
    try:
        if sys.platform == "win32":
            import subprocess

            # The console gives Ctrl-C to the command too, which may want to save.
            signal.signal(signal.SIGINT, lambda *_: None)
            return subprocess.call([tree.find_program(command[0]), *command[1:]])
        # Become the command, so that its signals and exit status need no relay.
        # It would inherit the two signals that Python ignores.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        _complain(f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _install(args: argparse.Namespace) -> int:
    from .patching import install

    target = None if args.target is None else _path(args.target)
    if args.command == "status":
        return 0 if install.status(target) else 1
    if args.command == "apply":
        install.apply(target, args.mode)
    else:
        install.revert(target)
    return 0


def _migrate(args: argparse.Namespace) -> int:
    from .migrate import commands

    paths = [_path(text) for text in args.paths]
    exclude = [_path(glob).as_posix() for glob in args.exclude]
    like = None if args.like is None else _path(args.like)
    if args.check:
        return commands.check(paths, _complain, exclude, like)
    if args.in_place:
        return commands.convert_in_place(*paths, exclude=exclude, like=like)
    if len(paths) != 2:
        args.parser.error("give SRC and DST, or --in-place and one or more paths")
    return commands.convert(paths[0], paths[1], exclude, like)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-passthrough",
        description="Make torch.compile(model) save and load like the eager model.",
    )
    version = f"%(prog)s {__version__}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, text: str, handler: Any, usage: str | None = None) -> Any:
        command = commands.add_parser(name, help=text, description=text, usage=usage)
        command.set_defaults(parser=command, handler=handler)
        return command

    run = add(
        "run",
        "run a command on a patched overlay of torch, leaving the install as it is",
        _run,
        "%(prog)s [--mode MODE] -- COMMAND...",
    )
    run.add_argument(
        "--mode", choices=_MODES, help="the mode of the command and its children"
    )
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    for name, summary in (
        ("apply", "patch the installed torch"),
        ("revert", "undo `apply`"),
        ("status", "show torch's version and state; exit 0 if it is patched, else 1"),
    ):
        command = add(name, summary, _install)
        command.add_argument(
            "--target",
            metavar="DIR",
            help="a folder that contains torch/: a checkout or a site-packages",
        )
        if name == "apply":
            command.add_argument(
                "--mode",
                choices=_MODES,
                help="make this the default mode; otherwise it is kept, or at first 1",
            )
    migrate = add(
        "migrate",
        "remove _orig_mod from the keys of checkpoint files and folders",
        _migrate,
        "%(prog)s [--like OLD] [--exclude GLOB] SRC DST\n"
        "       %(prog)s [--like OLD] [--exclude GLOB] --in-place PATH...\n"
        "       %(prog)s [--like OLD] [--exclude GLOB] --check PATH...",
    )
    migrate.add_argument("paths", nargs="+", help=argparse.SUPPRESS)
    mode = migrate.add_mutually_exclusive_group()
    mode.add_argument(
        "--in-place", action="store_true", help="replace each file atomically"
    )
    mode.add_argument(
        "--check",
        action="store_true",
        help="list files that may have old keys; exit 0 for none, 1 for some, and 2 "
        "for an error",
    )
    migrate.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave files and folders with this name or path as they are; repeatable",
    )
    migrate.add_argument(
        "--like",
        metavar="OLD",
        help="convert back: spell the keys as this earlier file or folder does",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = _parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A file's name need not be text.
            stream.reconfigure(errors="backslashreplace")
    try:
        return int(args.handler(args))
    except (PassthroughError, OSError) as error:
        _complain(error)
        # For `migrate`, 1 means that it found something.
        return 2 if args.command == "migrate" else 1
    except KeyboardInterrupt:
        _complain("interrupted. Run the same command again to finish.")
        return 130
