"""Every hash and cipher of the format. With no key, the hashes are plain BLAKE3 and nothing is encrypted."""

import hmac
from typing import Any

from blake3 import blake3

from nra_reader.format.keys import Key

Buffer = bytes | bytearray | memoryview
NONCE_BYTES = 12
TAG_BYTES = 16


class FailedCheck(Exception):
    """Some bytes are not what they should be. The caller that knows their file turns this into a full message."""


class Crypto:
    """The hashes and ciphers of one archive. Each purpose has a key of its own, derived from the encryption key."""

    def __init__(self, key: Key | None, *, keyed_chunks: bool = True) -> None:
        """Derive the keys. Pass `keyed_chunks=False` for a stock archive, whose chunk hashes are never keyed."""
        self.key = key
        self._chunk_key: Any = _derived(key, "chunk hash") if keyed_chunks else None
        self._nonce_key = _derived(key, "block nonce")
        self._head_key = _derived(key, "head")
        self._name_key = _derived(key, "name hash")
        self._id_key = _derived(key, "opaque id")
        self._identity_key = _derived(key, "identity")
        if key:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV

            self._invalid_tag = InvalidTag
            self._block_cipher = AESGCM(key.secret)
            self._page_cipher = AESSIV(key.derive("index", 64))

    def chunk_hash(self, chunk: Buffer) -> bytes:
        return blake3(chunk, key=self._chunk_key).digest()

    def file_digest(self, chunk_hashes: list[bytes]) -> bytes:
        """Return a file's digest from its chunks' hashes. A file of one chunk has that chunk's hash."""
        if len(chunk_hashes) == 1:
            return chunk_hashes[0]
        # Without a context of its own, a file whose content is these hashes would get the same digest.
        return blake3(b"".join(chunk_hashes), derive_key_context="nra-pipeline 1 file digest").digest()

    def name_hash(self, name: str) -> bytes:
        """Return the 12 bytes under which the table of names lists a sample's key or a file's id."""
        return blake3(name.encode(errors="surrogatepass"), key=self._name_key).digest(12)

    def opaque_id(self, file_id: str) -> str:
        """Return the hash that stands for a file's id in the stock manifest, where names are hidden."""
        return blake3(file_id.encode(), key=self._id_key).hexdigest(16)

    def identity(self, content: bytes) -> bytes:
        """Return the 16-byte identity of a volume or a root, given bytes that determine what it holds."""
        return blake3(content, key=self._identity_key).digest(16)

    def head_tag(self, head: bytes) -> bytes:
        """Return the tag that authenticates a file's head. Without a key it is only a checksum."""
        return blake3(head, key=self._head_key).digest(TAG_BYTES)

    def encrypt_block(self, tagged: bytes) -> tuple[bytes, bytes]:
        """Encrypt a block's tag byte and payload with AES-GCM, and return the nonce and the ciphertext.

        The nonce is a keyed hash of the plaintext. So builds are reproducible, and no nonce is used for two plaintexts.
        """
        nonce = blake3(tagged, key=self._nonce_key).digest(NONCE_BYTES)
        return nonce, self._block_cipher.encrypt(nonce, tagged, None)

    def decrypt_block(self, stored: memoryview) -> bytes:
        """Return the plaintext of a block that is stored as its nonce and its ciphertext. Raises FailedCheck."""
        try:
            return self._block_cipher.decrypt(stored[:NONCE_BYTES], stored[NONCE_BYTES:], None)
        except (self._invalid_tag, ValueError):
            raise FailedCheck("fails authentication") from None

    def seal_page(self, page: bytes, place: bytes) -> bytes:
        """Return an index page encrypted, or behind a checksum if there is no key.

        `place` says where in the index the page belongs. Both forms cover it, so a page that is moved fails to open.
        """
        if self.key:
            return self._page_cipher.encrypt(page, [place])
        return blake3(place + page).digest(TAG_BYTES) + page

    def open_page(self, sealed: bytes, place: bytes) -> bytes:
        """Return the page that `seal_page` sealed. Raise FailedCheck if it was changed or belongs to another place."""
        if not self.key:
            page = sealed[TAG_BYTES:]
            if not hmac.compare_digest(self.seal_page(page, place), sealed):
                raise FailedCheck("fails its checksum")
            return page
        try:
            return self._page_cipher.decrypt(sealed, [place])
        except (self._invalid_tag, ValueError):
            raise FailedCheck("fails authentication") from None


def _derived(key: Key | None, purpose: str) -> Any:
    """Return the key for one purpose, or None without a key.

    The type is Any because BLAKE3 takes None for no key, though its type hints do not say so.
    """
    return key.derive(purpose) if key else None
