"""Finding, reading and making encryption keys, and deriving other keys from one."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from blake3 import blake3

from nra_reader.errors import EncryptionKeyError, UsageError
from nra_reader.files import PARTIAL_SUFFIX, sync_folder, user_path
from nra_reader.text import decode_text

DEFAULT_NAME = "default"
_VARIABLE = "NRA_ENCRYPTION_KEY"
_HEX_KEY = re.compile(r"[0-9a-fA-F]{64}")
_MAX_KEY_FILE_BYTES = 64 * 1024


class MissingKeyError(EncryptionKeyError):
    """No key was named or set, and the key folder does not have the right one."""


class Key:
    """An encryption key of 32 secret bytes. It prints as its fingerprint, so that it cannot reach a log by accident."""

    def __init__(self, secret: bytes) -> None:
        if len(secret) != 32:
            raise EncryptionKeyError(f"A key has 32 bytes, and this one has {len(secret)}. Give it as 64 hex digits.")
        self.secret = secret
        self.fingerprint = self.derive("fingerprint")[:8].hex()

    def derive(self, purpose: str, length: int = 32) -> bytes:
        """Return a key of `length` bytes for one purpose. Keys for different purposes are unrelated."""
        return blake3(self.secret, derive_key_context=f"nra-pipeline 1 {purpose}").digest(length)

    def __repr__(self) -> str:
        return f"Key(fingerprint={self.fingerprint})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Key, (self.secret,)


# A key itself (as a Key, 32 bytes or 64 hex digits), a name in the key folder, or a key file's path.
KeyLike = Key | bytes | str | os.PathLike[str]


def key_folder() -> Path:
    """Return the folder of key files: NRA_KEY_DIR, or else `nra-pipeline/keys` in the user's config folder."""
    if folder := os.environ.get("NRA_KEY_DIR"):
        return user_path(folder)
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "nra-pipeline" / "keys"


def key_path(name: str | os.PathLike[str]) -> Path:
    """Return the path of the key file that `name` stands for.

    A bare name means NAME.key in the key folder. A name is taken as a path if it is a path object, holds a slash, or
    holds a dot and names a file in the current folder.
    """
    text = os.fspath(name)
    if not isinstance(name, str) or os.sep in text or ("." in text and os.path.isfile(text)):
        return user_path(text)
    return key_folder() / f"{text.removesuffix('.key')}.key"


def _looks_like_a_key(text: str) -> bool:
    """Return whether a key's name is really the key itself, perhaps mistyped. No message may then repeat it."""
    return bool(re.search(r"[0-9a-fA-F]{40}", text)) and not os.path.exists(text)


def load_key(given: KeyLike) -> Key:
    """Return the key that is given as a Key, 32 bytes, 64 hex digits, a name in the key folder or a file's path."""
    if isinstance(given, Key):
        return given
    if isinstance(given, bytes):
        return Key(given)
    if isinstance(given, str) and _looks_like_a_key(given):
        return parse_key(given, "The key that was given")
    if not os.fspath(given).strip():
        raise UsageError("The key's name is empty. Name a key, or leave the option out.")
    return _read_key_file(key_path(given))


def writing_key(named: KeyLike | None, *, may_create: bool, announce: Callable[[str], object] = print) -> Key:
    """Return the key to encrypt with: `named`, else NRA_ENCRYPTION_KEY, else NRA_KEY_FILE, else the default key file.

    If there is none and `may_create` is set, the default key file is made and `announce` is told so.
    """
    if named is not None:
        return load_key(named)
    environment_key = next(_keys_in_environment(), None)
    if environment_key is not None:
        return environment_key
    default = key_path(DEFAULT_NAME)
    if not default.exists():
        if not may_create:
            raise MissingKeyError(
                f"There is no encryption key. Run `nra-pipeline keygen` and back its file up, or set {_VARIABLE} "
                "or NRA_KEY_FILE. None is made for a served or Hub-bound build: it could be lost with the machine."
            )
        # Another build may be making the default key at this moment. If it wins the race, its key is used.
        with suppress(FileExistsError):
            new_key = make_key(default)
            announce(
                f"Made the key {default} (fingerprint {new_key.fingerprint}). Back it up: no other opens the archive."
            )
    return _read_key_file(default)


def reading_key(fingerprint: str | None, given: KeyLike | None = None, *, address: str = "The archive") -> Key:
    """Return the key that has this fingerprint: `given` if there is one, or else any in the environment or key folder.

    Stock-written archives have no fingerprint, and get the key that a build would use. If no key fits, this raises
    MissingKeyError where the user named and set no key, and EncryptionKeyError otherwise.
    """
    named_keys = []
    folder_keys = []
    complaint = ""
    if given is not None:
        named_keys.append(load_key(given))
    else:
        try:
            for key in _keys_in_environment():
                named_keys.append(key)
        except EncryptionKeyError as error:
            # With a fingerprint, the right key may still be found in the key folder.
            if fingerprint is None:
                raise
            complaint = f" {error}"
        pattern = "*.key" if fingerprint else f"{DEFAULT_NAME}.key"
        for path in sorted(key_folder().glob(pattern)):
            with suppress(EncryptionKeyError):
                folder_keys.append(_read_key_file(path))
    candidates = named_keys + folder_keys
    for key in candidates:
        if fingerprint in (None, key.fingerprint):
            return key
    needed = f"the key with fingerprint {fingerprint}" if fingerprint else "a key"
    wrong_fingerprints = ", ".join(key.fingerprint for key in candidates)
    outcome = f"the wrong key was found ({wrong_fingerprints})" if candidates else "no key was found"
    error_type = EncryptionKeyError if named_keys or complaint else MissingKeyError
    raise error_type(
        f"{address} needs {needed}, and {outcome}. Set {_VARIABLE} or NRA_KEY_FILE, "
        f"or put the key's file in {key_folder()}.{complaint}"
    )


def make_key(path: Path) -> Key:
    """Write a new key that only its owner can read. Raises FileExistsError rather than overwrite one."""
    key = Key(os.urandom(32))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    aside = path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    try:
        with os.fdopen(os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(key.secret.hex() + "\n")
            file.flush()
            os.fsync(file.fileno())
        # Unlike a rename, a link fails when the name is taken.
        os.link(aside, path)
    finally:
        aside.unlink(missing_ok=True)
    sync_folder(path.parent)
    return key


def _keys_in_environment() -> Iterator[Key]:
    """Yield the key in NRA_ENCRYPTION_KEY and then the key in NRA_KEY_FILE, for each variable that is set."""
    text = os.environ.get(_VARIABLE, "")
    if text.strip():
        yield parse_key(text, _VARIABLE)
    path = os.environ.get("NRA_KEY_FILE", "").strip()
    if _looks_like_a_key(path):
        yield parse_key(path, "NRA_KEY_FILE")
    elif path:
        yield _read_key_file(user_path(path))


def _read_key_file(path: Path) -> Key:
    """Return the key in a key file. Raise EncryptionKeyError if the file cannot be read or holds no key."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_KEY_FILE_BYTES)
    except OSError as error:
        raise EncryptionKeyError(
            f"The key file {path} cannot be read: {error.strerror}. Check its name, or run `nra-pipeline keygen`."
        ) from None
    try:
        text = decode_text(content)
    except UnicodeDecodeError:
        # A file that is not text is refused below, like any other that holds no key.
        text = ""
    return parse_key(text, f"The key file {path}")


def parse_key(text: str, where: str) -> Key:
    """Return the key whose 64 hex digits are in `text`. `where` names the text's origin in the error.

    Comment lines, line breaks, quotes, `0x` and a leading `export NRA_ENCRYPTION_KEY=` are all allowed.
    """
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    digits = re.sub(rf"^(export\s+)?{_VARIABLE}\s*=\s*", "", "".join(lines)).strip("\"'").removeprefix("0x")
    if not _HEX_KEY.fullmatch(digits):
        raise EncryptionKeyError(f"{where} does not hold 64 hex digits. Copy the whole key into it again.")
    return Key(bytes.fromhex(digits))
