"""The command line. The library is imported lazily, so that --help is instant."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import Any
lazy import json
lazy import traceback

import click

from anchorfit import __version__
from anchorfit.cli.commands import COMMANDS, print_text
from anchorfit.errors import AnchorfitError, GateError
lazy from anchorfit.findings import escape_control_characters
lazy from anchorfit.io import parallel

_GATE_FAILED, _BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _Commands(click.Group):
    """Catches every error once. Exit status 1 is reserved for a failed gate."""

    def invoke(self, ctx: click.Context) -> Any:
        wants_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            ctx.exit(_PIPE_CLOSED)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(_INTERRUPTED)
        except (AnchorfitError, OSError, MemoryError) as error:
            message = str(error) or "Out of memory."
            lines = map(escape_control_characters, message.split("\n"))
            with suppress(AnchorfitError):
                print_text("Error: " + "\n".join(lines) + "\n", to_stderr=True)
                if wants_json:
                    finding = {"severity": "error", "code": "bad-input", "message": message}
                    print_text(json.dumps({"ok": False, "findings": [finding]}) + "\n")
            ctx.exit(_GATE_FAILED if isinstance(error, GateError) else _BAD_INPUT)


@click.group(
    cls=_Commands,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def cli() -> None:
    """Will this detector learn from these boxes, and if not, what should change?

    \b
      anchorfit fit labels/ > anchors.yaml
      anchorfit check anchors.yaml

    Exit status: 0 done or passed, 1 the gate failed, 2 bad input or an unwritable output.
    """


def main() -> None:
    """Set the process up for one short run."""
    gc.disable()  # Imports and decoding create many objects and hardly any cycles.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # There are no matrix products.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # removes staged files
    parallel.enable_processes()
    if sys.stdout:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = _BAD_INPUT
    try:
        cli(prog_name="anchorfit")
    except SystemExit as exit_request:
        status = int(exit_request.code or 0)
    except Exception as error:  # An internal error must not read as a failed gate.
        with suppress(OSError):
            details = (
                f"{error}.\n"
                if isinstance(error, OSError)
                else f"internal error; please report it.\n{traceback.format_exc()}"
            )
            click.echo(f"Error: {details}", err=True, nl=False)
    # Everything is flushed. A normal exit would flush a broken stream again, and return 120.
    os._exit(status)
