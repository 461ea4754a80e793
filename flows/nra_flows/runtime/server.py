"""Finding a Prefect server, or starting one on loopback."""

import errno
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx

from nra_flows.runtime.lock_files import holding_lock_file, make_own_folder, server_lock_file
from nra_flows.runtime.login import (
    LOOPBACK,
    Login,
    kept_password,
    new_password,
    password_file,
    proxy_exemption,
    running_login,
)
from nra_reader.errors import NraError, TransientError, UsageError
from nra_reader.storage.addresses import public_address
from nra_writer.net.telemetry import set_variables

if TYPE_CHECKING:
    from prefect.settings import Settings

_START_SECONDS = 600
_STOP_SECONDS = 10


class LocalServer:
    """A Prefect server in a child process.

    The caller gives it a listening socket, so its address is known at once and stays the same after a restart. With a
    `scratch` folder the server is temporary, and removes that folder when it ends.
    """

    def __init__(
        self,
        listener: socket.socket,
        environment: Mapping[str, str],
        scratch: Path | None = None,
        *,
        has_own_password: bool = True,
    ) -> None:
        self.url = _url_of(listener)
        self.has_own_password = has_own_password
        self._listener = listener
        self._environment = environment
        self._scratch = scratch
        self._process = self._start()

    def _start(self) -> "subprocess.Popen[bytes]":
        """Start the server's process. It inherits the socket, and stops when its standard input is closed."""
        descriptor = self._listener.fileno()
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "nra_flows.runtime.server_process", str(descriptor), str(self._scratch or "")],
            env={**os.environ, **self._environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[descriptor],
            # Whoever can write to the database can make `serve` run code, with no password.
            umask=0o077,
            # Ctrl-C must not end the server before the runs have told it that they were interrupted.
            start_new_session=True,
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        """Wait until the server answers its health check. Raise if it dies first or takes too long."""
        deadline = time.monotonic() + _START_SECONDS
        with httpx.Client(trust_env=False, verify=False, timeout=2) as client:
            while self.is_running and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if client.get(f"{self.url}/health").is_success:
                        return
                time.sleep(0.05)
        raise NraError(
            "Prefect's server did not start. Its own messages are above. "
            "If they blame its database, set PREFECT_HOME to a new folder and run this again."
        )

    def revive(self) -> bool:
        """Start the server again if it has died, and return whether it had."""
        if self.is_running:
            return False
        self.stop()
        self._process = self._start()
        return True

    def stop(self) -> None:
        """Ask the server to stop by closing its standard input, and kill it if it takes too long."""
        try:
            self._process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.communicate()


@contextmanager
def any_server(note: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Point Prefect at a server for one command: the configured one, else that of `serve`, else a temporary one.

    Yield a function that waits until the server is ready, so that the caller can import its flow meanwhile.
    """
    settings = prefect_settings()
    variables = _known_server(settings)
    if variables:
        with _using_server(variables):
            try:
                check_server(variables["PREFECT_API_URL"])
            except TransientError as error:
                note(f"{error} This run goes on without it, and will not show in its history.")
            else:
                yield lambda: None
                return
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nra-prefect-")))
        password = new_password()
        # Only the server keeps the port, so that a call fails at once if it has died.
        with _listen(0) as listener:
            server = LocalServer(listener, _temporary_settings(scratch, password), scratch)
        stack.callback(server.kill)
        client_settings = {
            "PREFECT_API_URL": server.url,
            "PREFECT_API_AUTH_STRING": password,
            "PREFECT_API_KEY": "",
            "PREFECT_LOGGING_TO_API_ENABLED": "false",
            "PREFECT_RESULTS_LOCAL_STORAGE_PATH": str(scratch),
        }
        stack.enter_context(_using_server(client_settings))
        stack.callback(_flush_events, server)
        yield server.wait_until_ready


@contextmanager
def lasting_server(port: int | None) -> Iterator[LocalServer | None]:
    """Point Prefect at a server for `serve`: the configured one, else a new one on Prefect's usual database.

    Yield the server that was started, or None if the configured one is used.
    """
    settings = prefect_settings()
    other_serve = running_login(settings.home, settings.api.url)
    if other_serve:
        raise UsageError(
            f"`nra-pipeline serve` is running already, with its server at {other_serve.url}. Stop that one first."
        )
    if settings.api.url:
        if port is not None:
            raise UsageError("--port is for a server that `serve` starts, but PREFECT_API_URL names one. Drop either.")
        check_server(settings.api.url)
        with _using_server({"PREFECT_API_URL": settings.api.url}):
            yield None
        return
    make_own_folder(settings.home)
    with ExitStack() as stack:
        if port is None:
            port = settings.server.api.port
        listener = stack.enter_context(_listen(port))
        url = _url_of(listener)
        origin = url.removesuffix("/api")
        defaults = {
            # Prefect's default lets any web page in the user's browser call the API.
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"{origin},{origin.replace(LOOPBACK, 'localhost')}",
            # One transaction for each of a task's states would cost more than the task.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
            # The default folder is inside the installed package, which may be read-only.
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(settings.home / "ui"),
        }
        users_password = settings.server.api.auth_string or settings.api.auth_string
        password = users_password.get_secret_value() if users_password else kept_password(password_file(settings.home))
        client_settings = Login(url, password).variables()
        overrides = client_settings | {"PREFECT_SERVER_API_AUTH_STRING": password}
        server = LocalServer(listener, {**defaults, **os.environ, **overrides}, has_own_password=not users_password)
        stack.callback(server.stop)
        # A password that the user chose is written nowhere.
        shared_login = Login(url, "" if users_password else password)
        stack.enter_context(holding_lock_file(server_lock_file(settings.home), shared_login.as_text()))
        stack.enter_context(_using_server(client_settings))
        server.wait_until_ready()
        yield server


@contextmanager
def existing_server() -> Iterator[None]:
    """Point Prefect at the configured server for `deploy`, and raise if there is none, since workers need one too."""
    settings = prefect_settings()
    if not settings.api.url:
        raise UsageError(
            "A work pool needs a Prefect server that stays up. Set PREFECT_API_URL to its address, "
            "or use `nra-pipeline serve`, which needs neither."
        )
    variables = _known_server(settings)
    with _using_server(variables):
        check_server(variables["PREFECT_API_URL"])
        yield


def _known_server(settings: "Settings") -> dict[str, str]:
    """Return a client's variables for the server of `serve` or the configured one, or none if there is neither."""
    login = running_login(settings.home, settings.api.url)
    if login:
        return login.variables()
    return {"PREFECT_API_URL": settings.api.url} if settings.api.url else {}


def prefect_settings() -> "Settings":
    """Return Prefect's current settings, or raise a UsageError that names the setting that is wrong."""
    try:
        from prefect.settings import get_current_settings

        return get_current_settings()
    except UnicodeError:
        raise UsageError("Prefect reads .env and prefect.toml as UTF-8, and one is not. Save it as UTF-8.") from None
    except ValueError as error:
        faults: list[dict[str, Any]] = getattr(error, "errors", list)()
        # pydantic's own text repeats the value, which may be a password.
        causes = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults) or error
        raise UsageError(f"A Prefect setting is wrong ({causes}). Check the PREFECT_ variables and .env.") from None


def check_server(url: str) -> None:
    """Raise TransientError if the Prefect server at `url` does not answer, or UsageError if it refuses this client."""
    api = prefect_settings().api
    headers = {}
    if api.auth_string:
        headers["Authorization"] = f"Basic {b64encode(api.auth_string.get_secret_value().encode()).decode()}"
    elif api.key:
        headers["Authorization"] = f"Bearer {api.key.get_secret_value()}"
    where = f"The Prefect server at {public_address(url)}"
    os.environ.update(proxy_exemption())
    try:
        # /health would not do: it is open without the password.
        reply = httpx.post(f"{url.rstrip('/')}/flows/count", headers=headers, timeout=30, verify=_tls_verification(url))
    except (httpx.UnsupportedProtocol, httpx.InvalidURL):
        raise UsageError("PREFECT_API_URL is not an address. It looks like http://127.0.0.1:4200/api.") from None
    except httpx.TransportError as error:
        raise TransientError(f"{where} does not answer ({error}). Start it, or unset PREFECT_API_URL.") from None
    if reply.status_code in (401, 403):
        raise UsageError(f"{where} refused the password. Set PREFECT_API_AUTH_STRING to its USER:PASSWORD.")
    if reply.is_server_error or reply.status_code == 429:
        raise TransientError(f"{where} answers with status {reply.status_code}. See its log.")
    if not reply.is_success:
        raise UsageError(f"{where} answers with status {reply.status_code}. PREFECT_API_URL should end in /api.")


def _tls_verification(url: str) -> bool | ssl.SSLContext:
    """Return httpx's `verify` argument for `url`, as Prefect's own TLS settings ask."""
    api = prefect_settings().api
    if not url.startswith("https:") or api.tls_insecure_skip_verify:
        return False
    return ssl.create_default_context(cafile=api.ssl_cert_file) if api.ssl_cert_file else True


@contextmanager
def _using_server(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the block, so that this process and its children use the server that they name."""
    from prefect.context import refresh_global_settings_context

    os.environ.update(proxy_exemption())
    restore = set_variables(variables)
    refresh_global_settings_context()
    try:
        yield
    finally:
        restore()
        refresh_global_settings_context()


def _flush_events(server: LocalServer) -> None:
    """Send Prefect's queued events while the temporary server still runs.

    Prefect would send them at exit, and then keep calling a server that has gone.
    """
    from prefect.events.worker import EventsWorker

    if server.is_running:
        EventsWorker.drain_all(timeout=_STOP_SECONDS)


def _temporary_settings(scratch: Path, password: str) -> dict[str, str]:
    """Return the environment of a temporary server, which runs only the services that one command needs.

    The server has its own database, so that commands side by side share nothing and a kill leaves no run open for ever.
    """
    return {
        "PREFECT_HOME": str(scratch),
        "PREFECT_PLUGINS_ENABLED": "false",
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{scratch}/prefect.db",
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
        "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
    }


def _listen(port: int) -> socket.socket:
    """Return a socket that listens on this loopback port, or on any free one for 0. Wait a while for a port in use."""
    # The server of a `serve` that was just killed holds the port until it notices.
    deadline = time.monotonic() + _STOP_SECONDS
    while True:
        try:
            return socket.create_server((LOOPBACK, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise UsageError(
                    f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). If a Prefect server is there, "
                    f"set PREFECT_API_URL=http://{LOOPBACK}:{port}/api. Otherwise choose another with --port."
                ) from None
        time.sleep(0.25)


def _url_of(listener: socket.socket) -> str:
    return f"http://{LOOPBACK}:{listener.getsockname()[1]}/api"
