"""The ``torch-passthrough`` command. Each subcommand imports only what it needs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from torch_passthrough import __version__
from torch_passthrough.errors import PassthroughError


def _complain(message: object) -> None:
    print(f"torch-passthrough: error: {message}", file=sys.stderr)


def _run(args: argparse.Namespace) -> int:
    from torch_passthrough import overlay

    command = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not command:
        args.parser.error("name a command, as in: run -- python train.py")
    if folder := overlay.for_installed_torch():
        overlay.enter(folder)
    try:
        if sys.platform == "win32":
            import subprocess

            return subprocess.call(command)
        # Become the command, so that its signals and exit status need no relay.
        # It would inherit the two signals that Python ignores.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        _complain(f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _install(args: argparse.Namespace) -> int:
    from torch_passthrough import install

    if args.command == "status":
        return 0 if install.status(args.target) else 1
    (install.apply if args.command == "apply" else install.revert)(args.target)
    return 0


def _migrate(args: argparse.Namespace) -> int:
    from torch_passthrough.migrate import commands

    if args.check:
        return commands.check(args.paths, _complain)
    if len(args.paths) != (1 if args.in_place else 2):
        args.parser.error("give SRC and DST, or --in-place and SRC")
    (commands.convert_in_place if args.in_place else commands.convert)(*args.paths)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-passthrough",
        description="Make torch.compile(model) save and load like the eager model.",
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {__version__}"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(
        name: str, summary: str, usage: str | None = None
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=summary, description=summary, usage=usage
        )
        command.set_defaults(parser=command)
        return command

    run = add(
        "run",
        "run a command on a patched overlay of torch, leaving the install as it is",
        "%(prog)s -- COMMAND...",
    )
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(handler=_run)
    for name, summary in (
        ("apply", "patch the installed torch"),
        ("revert", "undo `apply`"),
        ("status", "show torch's version and state; exit 0 if it is patched, else 1"),
    ):
        command = add(name, summary)
        command.add_argument(
            "--target",
            type=Path,
            metavar="DIR",
            help="a folder that contains torch/: a checkout or a site-packages",
        )
        command.set_defaults(handler=_install)
    migrate = add(
        "migrate",
        "remove _orig_mod from the keys of checkpoint files and folders",
        "%(prog)s SRC DST\n"
        "       %(prog)s --in-place SRC\n"
        "       %(prog)s --check PATH...",
    )
    migrate.add_argument("paths", nargs="+", type=Path, help=argparse.SUPPRESS)
    mode = migrate.add_mutually_exclusive_group()
    mode.add_argument(
        "--in-place", action="store_true", help="replace each file atomically"
    )
    mode.add_argument(
        "--check",
        action="store_true",
        help="list files with old keys; exit 0 for none, 1 for some, 2 for an error",
    )
    migrate.set_defaults(handler=_migrate)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = args.handler(args)
    except (PassthroughError, OSError) as error:
        _complain(error)
        return 2 if args.command == "migrate" else 1  # There, 1 means old keys.
    except KeyboardInterrupt:
        _complain("interrupted. Run the same command again to finish.")
        return 130
    return status
