"""Holding a work folder in a bucket against builds on other machines. Only the store's clock is used."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from nra_reader.errors import AlreadyRunningError, BuildError, NraError
from nra_reader.files import write_whole
from nra_reader.storage.addresses import S3Address
from nra_writer.net import bucket
from nra_writer.net.bucket import ABSENT, STATE_FOLDER

RENEWAL_SECONDS = 5.0
# A holder that has been silent for this long is taken to be dead.
EXPIRY_SECONDS = 40.0
_FREE = b"free"
LEASE_FILE = f"{STATE_FOLDER}/lease"


class Lease(Struct, frozen=True):
    """One run's hold on a folder. It travels with each step, so that a worker can check it before it writes."""

    folder: S3Address
    # The lease's object starts with this for as long as the run holds it.
    token: bytes

    def require(self) -> None:
        """Raise unless the run still holds the folder."""
        stored = bucket.get(self.folder.child(LEASE_FILE))
        if stored is None or not stored.content.startswith(self.token):
            raise BuildError(
                f"Another build took over {self.folder} while this one could not reach it. "
                "Let that one finish: it carries on from the same work."
            )


# The leases that this process has taken, whether or not it has lost them since.
_taken: list[Lease] = []


@contextmanager
def leased(folder: S3Address, local: Path) -> Iterator[None]:
    """Hold the lease on a work folder in a bucket for the block, and renew it from a thread.

    Raise AlreadyRunningError if a live build holds it. The caller holds the lock of `local`, the folder's mirror on
    this machine, so a lease that was taken from that mirror belongs to a dead run and is taken over at once.
    """
    holder_file = local / "holder"
    if not holder_file.exists():
        write_whole(holder_file, os.urandom(16).hex().encode())
    holder = holder_file.read_bytes()
    address = folder.child(LEASE_FILE)
    ended = threading.Event()
    # Each run has a token of its own, so the steps that outlive a killed run stop too.
    lease = Lease(folder, b"%b %b" % (holder, os.urandom(8).hex().encode()))

    def write_lease(over: str) -> str | None:
        """Write the lease if its ETag is still `over`, and return the new ETag, or None if another build wrote first.

        A random ending gives each renewal a new ETag, by which a waiting build sees that the holder is alive.
        """
        return bucket.put(address, b"%b %b" % (lease.token, os.urandom(8).hex().encode()), over=over)

    bucket.require_conditional_puts(folder)
    free_etag = _wait_until_free(address, holder)
    etag = None if free_etag is None else write_lease(free_etag)
    if not etag:
        raise AlreadyRunningError(f"Another build is using {folder}. Wait for it to end, or stop it.")

    def keep_renewing() -> None:
        """Renew the lease every few seconds, until the block ends or another build has taken the lease."""
        nonlocal etag
        while etag and not ended.wait(RENEWAL_SECONDS):
            # An outage costs the lease only if someone takes it meanwhile.
            with suppress(NraError):
                stored = bucket.get(address)
                etag = write_lease(stored.etag) if stored and stored.content.startswith(lease.token) else None

    _taken.append(lease)
    renewer = threading.Thread(target=keep_renewing, name="nra-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        _taken.remove(lease)
        ended.set()
        renewer.join(RENEWAL_SECONDS)
        with suppress(NraError):
            if etag:
                # The object is freed and not deleted, since it also tells a source around this folder to skip the
                # folder.
                bucket.put(address, _FREE, over=etag)


def lease_over(folder: S3Address) -> Lease | None:
    """Return the lease that this process took on `folder`, or on a folder above it."""
    for lease in _taken.copy():
        if f"{folder}/".startswith(f"{lease.folder}/"):
            return lease
    return None


def _wait_until_free(address: S3Address, holder: bytes) -> str | None:
    """Wait until the lease is absent, freed, expired or this holder's own, and return the ETag to write over.

    Return None as soon as another holder renews the lease, which shows that it is alive.
    """
    first = stored = bucket.get(address)
    while stored:
        if stored.content == _FREE or stored.content.startswith(holder) or stored.age > EXPIRY_SECONDS:
            return stored.etag
        if first and stored.etag != first.etag:
            return None
        time.sleep(RENEWAL_SECONDS / 5)
        stored = bucket.get(address)
    return ABSENT
