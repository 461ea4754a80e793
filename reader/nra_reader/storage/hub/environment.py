"""huggingface_hub's settings, read as it reads them. Importing it would take longer than fetching a first batch."""

import configparser
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from nra_reader.errors import StorageError, UsageError
from nra_reader.extras import require
from nra_reader.storage.addresses import HubAddress, parse_hub_address
from nra_reader.text import decode_text

_PUBLIC_HUB = "https://huggingface.co"
# The client renews a browser login's token when it has less than this left.
_RENEWAL_SECONDS = 24 * 3600


def endpoint() -> str:
    """Return the Hub's base URL: HF_ENDPOINT, or else the public Hub's."""
    return (os.environ.get("HF_ENDPOINT", "").strip() or _PUBLIC_HUB).rstrip("/")


def url_of(file: HubAddress, origin: str) -> str:
    """Return the URL from which the Hub at `origin` serves a file. With no revision, that is the file on `main`."""
    repo = file.repo_id if file.repo_type == "model" else f"{file.repo_type}s/{file.repo_id}"
    return f"{origin.rstrip('/')}/{repo}/resolve/{quote(file.revision or 'main', safe='')}/{quote(file.path)}"


def is_offline() -> bool:
    return _is_true(os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE"))


def address_of_link(url: str) -> HubAddress | None:
    """Return the Hub address that a link copied from the Hub's pages stands for, or None for any other URL.

    Read as a plain URL, such a link would get no token, and would not be pinned to one commit.
    """
    hub = endpoint()
    origins = re.escape(hub)
    if hub == _PUBLIC_HUB:
        origins += "|" + re.escape("https://hf.co")
    repo = r"(?:datasets/|spaces/)?[^/]+/[^/]+"
    revision = r"refs/pr/\d+|refs/convert/[\w.-]+|[^/]+"
    if match := re.match(rf"(?:{origins})/({repo})/(?:resolve|blob)/({revision})/([^?#]+)", url):
        with suppress(UsageError):
            return parse_hub_address(f"hf://{match[1]}@{match[2]}/{unquote(match[3])}")
    return None


def find_token(given: str | None) -> str | None:
    """Return the token to send to the Hub, or None: `given`, else the environment's, else that of the saved login.

    The order is huggingface_hub's. That library is imported only for a token that must be exchanged or renewed, or that
    lies in Colab's vault.
    """
    if given is not None:
        return _cleaned(given, "The token given")
    if _is_true(os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
        return None
    if os.environ.get("HF_OIDC_RESOURCE"):
        return _token_from_client()
    token = _cleaned(os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or "", "HF_TOKEN")
    if token:
        return token
    path = _token_path()
    try:
        saved = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        saved = b""
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Make the Hub's token file readable, or set HF_TOKEN.") from None
    token = _cleaned(decode_text(saved, errors="replace"), str(path))
    if token and _needs_renewal(token, path.with_name("stored_tokens")):
        return _token_from_client()
    if not token and "google.colab" in sys.modules:
        return _token_from_client()
    return token


def _token_path() -> Path:
    """Return the path of the file in which `hf auth login` saves its token."""
    home = os.environ.get("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    path = os.environ.get("HF_TOKEN_PATH", os.path.join(home, "token"))
    return Path(os.path.expandvars(os.path.expanduser(path)))


def _needs_renewal(token: str, stored_tokens: Path) -> bool:
    """Return whether the file `stored_tokens` lists this token as a renewable login that expires within a day."""
    logins = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, ValueError):
        logins.read(stored_tokens, encoding="utf-8")
        for login in logins.values():
            if login.get("hf_token") == token and "refresh_token" in login:
                return float(login.get("expires_at", "inf")) - _RENEWAL_SECONDS < time.time()
    return False


def _token_from_client() -> str | None:
    """Return the token that huggingface_hub finds. Only it can exchange or renew one, or read Colab's vault."""
    require("huggingface_hub", "This kind of login to the Hub")
    from huggingface_hub import get_token

    try:
        return get_token()
    except Exception as error:
        raise StorageError(f"No token for the Hub could be obtained: {error}") from None


def _cleaned(token: str, origin: str) -> str | None:
    """Return a token without line breaks or outer spaces, or None if it is empty.

    A token with other odd characters raises a UsageError, which names its `origin` and never shows the token.
    """
    token = token.replace("\r", "").replace("\n", "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError(f"{origin} holds spaces or characters that no token has. Copy it from the Hub again.")
    return token or None


def _is_true(value: str | None) -> bool:
    return (value or "").upper() in ("1", "ON", "YES", "TRUE")
