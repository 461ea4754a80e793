"""The password of the server that `serve` starts, and how the same user's other commands find both."""

import os
import secrets
from pathlib import Path
from typing import NamedTuple

from nra_flows.runtime.lock_files import own_folder, read_lock_file, server_lock_file
from nra_reader.files import make_private, write_whole

LOOPBACK = "127.0.0.1"


class Login(NamedTuple):
    """The address of the server of a running `serve`, and its password. The password is empty if the user chose it."""

    url: str
    password: str

    def variables(self) -> dict[str, str]:
        """Return the environment variables that log a client in.

        The password never comes without its server's address.
        """
        variables = {"PREFECT_API_URL": self.url}
        if self.password:
            variables["PREFECT_API_AUTH_STRING"] = self.password
        return variables | proxy_exemption()

    def as_text(self) -> str:
        """Return the login as the server's lock file holds it."""
        return f"{self.url}\n{self.password}"


def running_login(prefect_home: Path, configured_url: str | None) -> Login | None:
    """Return the login of a running `serve`, unless PREFECT_API_URL names another server.

    `serve` holds its port for as long as it holds the lock file, so no other program can be listening there.
    """
    text = read_lock_file(server_lock_file(prefect_home))
    if not text:
        return None
    url, _, password = text.partition("\n")
    spellings = (url, url.replace(LOOPBACK, "localhost"))
    if configured_url and configured_url.rstrip("/") not in spellings:
        return None
    return Login(url, password)


def new_password() -> str:
    """Return a login in Prefect's form, USER:PASSWORD."""
    return f"nra:{secrets.token_hex(16)}"


def password_file(prefect_home: Path) -> Path:
    return own_folder(prefect_home) / "password"


def kept_password(path: Path) -> str:
    """Return the password in the file at `path`, which is created with a new password the first time.

    The password is kept so that runs outlive a restart of the server.
    """
    password = path.read_text().strip() if path.exists() else ""
    if password:
        make_private(path)
        return password
    password = new_password()
    write_whole(path, f"{password}\n".encode(), private=True)
    return password


def proxy_exemption() -> dict[str, str]:
    """Return the variables that keep loopback requests off a proxy, which would fail them and see the password."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*" and LOOPBACK not in exempt.split(","):
        exempt = f"{exempt},{LOOPBACK}".lstrip(",")
    return {"no_proxy": exempt, "NO_PROXY": exempt}
