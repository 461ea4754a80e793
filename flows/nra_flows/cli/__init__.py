"""The `nra-pipeline` command. Each command imports what it needs when it runs, so that `--help` answers at once."""

import io
import os
import re
import sys
import warnings
from pathlib import Path

import typer

from nra_flows.cli import archives, diff, editing, init, packing, report, running, upkeep
from nra_flows.cli.common import note, show
from nra_reader.errors import NraError, UsageError, explain_os_error
from nra_reader.text import decode_text
from nra_reader.threads import tune_interpreter
from nra_writer.net import telemetry

# Only these variables are read from `.env`. The current folder may be a dataset from someone else, and other variables
# could change what a worker runs.
_SETTINGS = re.compile(
    r"(NRA|HF|PREFECT)_\w+|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE"
    # AWS_CONFIG_FILE is left out, since that file can name a program to run.
    r"|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL|PROFILE|NO_SIGN_REQUEST)"
    r"|AWS_EC2_METADATA_DISABLED"
)

app = typer.Typer(
    help="Turn a dataset into verified, encrypted NRA archives that train straight from a URL.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (running, upkeep, init, packing, editing, archives, diff, report):
    app.add_typer(module.app)


def main() -> None:
    """Set up the process and run the command. An expected failure is printed as a message, with no traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        _load_settings(Path(".env"))
        telemetry.turn_off()
        # The work is spread over processes already, and starting NumPy's own threads only costs time.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        warnings.showwarning = lambda message, *where, **more: note(f"Warning: {message}")
        tune_interpreter()
        app()
    except (NraError, OSError) as error:
        failure = explain_os_error(error) if isinstance(error, OSError) else error
        note(f"Error: {failure}")
        if "--json" in sys.argv:
            offered = {"readings": failure.readings} if failure.readings else {}
            show({"error": str(failure), **offered}, "", as_json=True)
        sys.exit(failure.exit_status)


def _load_settings(path: Path) -> None:
    """Set the allowed variables from the `.env` file at `path`, unless the environment sets them already."""
    if not path.is_file():
        return
    from dotenv import dotenv_values

    try:
        text = decode_text(path.read_bytes())
    except UnicodeDecodeError:
        raise UsageError(f"{path.absolute()} is not UTF-8. Save it as UTF-8.") from None
    for name, value in dotenv_values(stream=io.StringIO(text, newline=None), interpolate=False).items():
        if value and _SETTINGS.fullmatch(name):
            # The value is converted by way of bytes, so that it can be set under any locale.
            os.environ.setdefault(name, os.fsdecode(value.replace("\0", "").encode()))
