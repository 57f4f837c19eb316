"""The entry point. It turns errors into one message and an exit status."""

import gc
import signal
import sys
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import typer

from ocannlc import __version__
from ocannlc.cli.command import as_command
from ocannlc.formats.config.settings import ConfigWarning
from ocannlc.formats.errors import Error
from ocannlc.formats.terminal import EscapingStream

# Each command is the function of its name in one of these modules. Only that module is imported.
COMMANDS = {
    **dict.fromkeys(("frontend", "shapes", "grad", "lower", "schedule", "codegen", "compile"), "passes"),
    **{name: name for name in ("run", "train", "export", "check", "bench", "compare")},
    "report": "bench",
    "eval": "train",
    **dict.fromkeys(("show", "config", "machine", "devices"), "describe"),
}
BUG = 70

_format_python_warning = warnings.formatwarning


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ocannlc {__version__}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """A tensor compiler as a toolchain of Unix passes.

    \b
    ocannlc frontend model.onnx | ocannlc shapes --dim batch=8 | ocannlc lower |
      ocannlc schedule | ocannlc codegen -o model.ocir
    ocannlc run model.ocir --inputs batch.npz --expect wanted.npz
    """


def _application(names: Iterable[str]) -> typer.Typer:
    application = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    application.callback()(_root)
    for name in names:
        module = import_module(f"ocannlc.cli.{COMMANDS[name]}")
        application.command(name)(as_command(getattr(module, name)))
    return application


def _with_each_operand_named(arguments: list[str]) -> list[str]:
    """`--operand A B` as `--operand A --operand B`, because the parser gives an option a fixed number of values."""
    spelled: list[str] = []
    for word in arguments:
        after_shape = spelled[-2:-1] == ["--operand"] or "".join(spelled[-1:]).startswith("--operand=")
        is_option = word.startswith("-") and not word.startswith("->")
        spelled += ["--operand", word] if after_shape and not is_option else [word]
    return spelled


def _format_warning(message: Warning | str, category: type[Warning], *place: Any) -> str:
    """A model's own warnings keep their file and line."""
    if issubclass(category, ConfigWarning):
        return f"ocannlc: warning: {message}\n"
    return _format_python_warning(message, category, *place)


def main() -> None:
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if sys.__stderr__ is not None:
        sys.stderr = EscapingStream(sys.__stderr__)
    # Reading IR makes many objects, and no garbage.
    gc.set_threshold(2_000_000)
    warnings.formatwarning = _format_warning  # type: ignore[assignment]
    chosen = tuple(name for name in COMMANDS if sys.argv[1:2] == [name])
    try:
        _application(chosen or COMMANDS)(_with_each_operand_named(sys.argv[1:]), prog_name="ocannlc")
    except Error as error:
        print(f"{' '.join(('ocannlc', *chosen))}: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except MemoryError:
        print("ocannlc: this machine has run out of memory", file=sys.stderr)
        sys.exit(3)
    except Exception:
        import traceback

        traceback.print_exc()
        print("ocannlc: this is a bug in ocannlc", file=sys.stderr)
        sys.exit(BUG)
    finally:
        # Spares the collector's last walks over everything, on the way out.
        gc.freeze()
