"""Values in the catalogue that only the holder of an archive's key may read."""

from base64 import b64decode, b64encode

from nra_reader.errors import PublishError
from nra_reader.format.crypto import Crypto, FailedCheck
from nra_reader.format.keys import Key
from nra_writer.publish.targets.base import CATALOGUE


def sealed(content: bytes, key: Key | None, purpose: str) -> str:
    """Encrypt `content` for the catalogue, and return it as base64. With no key it only gains a checksum.

    The same content gives the same text, so an unchanged value makes no commit. `purpose` says what the value is, and
    the same purpose must be given to unseal it.
    """
    return b64encode(Crypto(key).seal_page(content, f"catalogue: {purpose}".encode())).decode()


def unsealed(text: str, key: Key | None, purpose: str) -> bytes:
    """Return the content that `sealed` made this text from. Raise PublishError for damage, or for another key."""
    try:
        return Crypto(key).open_page(b64decode(text), f"catalogue: {purpose}".encode())
    except (FailedCheck, ValueError):
        raise PublishError(f"{CATALOGUE}: its {purpose} is damaged. Restore it from history or a backup.") from None
