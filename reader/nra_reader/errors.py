"""Expected failures. Each message says what went wrong, where, and what to do next."""

import errno
from collections.abc import Sequence
from typing import Any


class NraError(Exception):
    """A failure that is reported in a message, without a traceback.

    `cause` is what went wrong, without the place or the `advice`. `settings` are the keys of a manifest's `source`
    that would settle it, and `path` is a file that the message sends the user to. `readings` are the ways in which
    a refused source could be read, each as the `source` section of a manifest.
    """

    exit_status = 1

    # Only the message is positional, so that the error survives pickling on its way back from a worker.
    def __init__(
        self,
        message: str = "",
        *,
        cause: str = "",
        advice: str = "",
        settings: Sequence[str] = (),
        path: str = "",
        readings: Sequence[dict[str, Any]] = (),
    ) -> None:
        super().__init__(message)
        self.cause = cause or message
        self.advice = advice
        self.settings = tuple(settings)
        self.path = path
        self.readings = list(readings)


class UsageError(NraError):
    """A wrong call or a wrong manifest."""

    exit_status = 2


class TransientError(NraError):
    """The same call may succeed later. Every other failure is permanent, and is not retried."""


class SourceError(NraError):
    """The source cannot be listed or read."""


class DamagedShardError(SourceError):
    """One shard is cut short or corrupt. The others can still be converted."""


class StorageError(NraError):
    """A file or a server cannot give the bytes that were asked for."""


class ArchiveError(NraError):
    """A file cannot be opened or read as an archive."""


class DamagedArchiveError(ArchiveError):
    """An archive's bytes fail a check."""


class EncryptionKeyError(ArchiveError):
    """The key is missing, malformed or the wrong one."""


class BuildError(NraError):
    """A build cannot go on."""


class BrokenRuleError(BuildError):
    """The source, as it is, can never make this archive. A rerun looks at the source afresh."""


class UserCodeError(BuildError):
    """The user's transform, source or dataset raised. The message holds its traceback."""


class AlreadyRunningError(NraError):
    """Another process holds this build's work folder."""


class PublishError(NraError):
    """A target refused an archive, or does not hold what was sent."""


def explain_os_error(error: OSError) -> NraError:
    """Return an NraError that gives the operating system's complaint and a next step."""
    where = f"{error.filename}: " if error.filename else ""
    cause = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return BuildError(f"{where}the disk is full ({cause}). Free some space, or write elsewhere, and run it again.")
    return StorageError(f"{where}{cause}. Check the path and its permissions.")


class BadValue(Exception):
    """A value does not fit its field's type. A build rejects its sample, and records the message as the reason."""
