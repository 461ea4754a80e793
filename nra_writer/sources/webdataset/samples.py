"""Sorts a tar's members into samples, by WebDataset's rule, without reading their contents."""

import re
from typing import BinaryIO

from nra_reader.errors import DamagedShardError
from nra_writer.sample import Notice, Skip
from nra_writer.sources.containers import tar
from nra_writer.sources.containers.streams import UNPACKING_ERRORS
from nra_writer.sources.discovery.private import Privacy
from nra_writer.sources.discovery.walk import JUNK, is_junk, printable
from nra_writer.sources.files import damaged

# Such as jpg, seg.png or txt.gz. Anything else is most likely the rest of a name that had a dot in it.
_USUAL_FIELD = re.compile(r"(?![0-9]+\.)[\w-]+(\.[\w-]+)*", re.ASCII)


class TarSamples:
    """An index of one tar's members by sample, which `scan` fills. `prefix` starts the keys in its remarks."""

    def __init__(self, prefix: str, privacy: Privacy) -> None:
        # For each stem and field: the member's name, where its content starts, and its size.
        self.samples: dict[str, dict[str, tuple[str, int, int]]] = {}
        # For each sparse member, by where its content starts: its stretches, and its whole size.
        self.sparse: dict[int, tuple[list[tuple[int, int]], int]] = {}
        # Why a stem's sample cannot be whole.
        self.faults: dict[str, str] = {}
        self.remarks: list[Skip | Notice] = []
        # Whether the samples can be read without going back, and where the last good member ends.
        self.in_order = True
        self.end = 0
        self._prefix = prefix
        self._privacy = privacy
        self._last_stem = ""
        # The field names that have been found usual, so that each is matched only once.
        self._usual_fields: set[str] = set()

    def scan(self, stream: BinaryIO, shard: str) -> DamagedShardError | None:
        """Index the members of the tar that is called `shard`, up to any damage. Return the damage's error, or None.

        After damage, the samples that may be incomplete are recorded in `faults`.
        """
        try:
            for kind, name, start, size, whole_size, link, stretches in tar.members(stream):
                if stretches is not None:
                    self.sparse[start] = stretches, whole_size
                if kind != tar.FOLDER:
                    self._add(kind, name.decode(errors="surrogateescape"), start, size, link)
                self.end = start + size
        except tar.TarDamage as damage:
            error = damaged(shard, f"at byte {damage.offset:,}", damage)
        except UNPACKING_ERRORS as damage:
            error = damaged(shard, f"after byte {self.end:,} of its unpacked content", damage)
            # The checksum covers the whole stream, so it does not tell which member is wrong.
            if "CRC" in str(damage):
                self.faults = dict.fromkeys(self.samples, "its shard fails its checksum")
        else:
            return None
        # Members of the last sample may be lost. Where samples are not side by side, so may those of any other.
        fields = {field for members in self.samples.values() for field in members}
        for stem, members in self.samples.items():
            if stem == self._last_stem or (not self.in_order and len(members) < len(fields)):
                self.faults.setdefault(stem, "some of its members may lie in the damaged part of the shard")
        return error

    def _add(self, kind: int, written: str, start: int, size: int, link: bytes) -> None:
        """File one member under its stem and field, or record why it is skipped or spoils its sample.

        `written` is the member's name as the tar has it, and `link` is a hard link's target.
        """
        may_be_unsafe = written[:1] in "./" or "/." in written or "//" in written
        name = _safe_name(written) if may_be_unsafe else written
        base_start = name.rfind("/") + 1
        dot = name.find(".", base_start + 1)
        rule = JUNK if is_junk(name) else self._privacy.rule_for(name, size)
        if rule:
            self._skip(name, rule)
            return
        if dot < 0 or dot == len(name) - 1 or name[base_start] == ".":
            self._skip(name, "a member whose name has no stem and extension")
            return
        stem = name[:dot]
        field = name[dot + 1 :].lower()
        if not name.isascii() and printable(name) != name:
            stem = printable(stem)
            self.faults[stem] = "a member's name is not UTF-8, which the format needs"
        if kind != tar.FILE:
            target = self._linked(link) if kind == tar.HARD_LINK else None
            if target is None:
                fault = f"its member {printable(name)} is a link or a device, which is not followed"
                self.faults.setdefault(stem, fault)
                self._skip(name, "a link or a device in a tar")
                return
            start, size = target
            self.in_order = False
        members = self.samples.setdefault(stem, {})
        if members and stem != self._last_stem:
            self.in_order = False
        if field in members:
            self.faults[stem] = f"the shard holds {printable(name)} twice, and nothing tells which is meant"
        if field not in self._usual_fields:
            if _USUAL_FIELD.fullmatch(field):
                self._usual_fields.add(field)
            else:
                self._notice(stem, "an odd field name, from a dot within a member's name")
        if may_be_unsafe and (written[0] == "/" or ".." in written.split("/")):
            self._notice(stem, "a member whose path leads out of the tar, stored under a safe name")
        members[field] = name, start, size
        self._last_stem = stem

    def _linked(self, link: bytes) -> tuple[int, int] | None:
        """Return the start and the size of the earlier member that a hard link names, or None if there is none.

        tar stores a file that it meets again as a link to the first.
        """
        name = _safe_name(link.decode(errors="surrogateescape"))
        dot = name.find(".", name.rfind("/") + 2)
        member = self.samples.get(name[:dot], {}).get(name[dot + 1 :].lower())
        return member[1:] if member else None

    def _skip(self, name: str, rule: str) -> None:
        self.remarks.append(Skip(self._prefix + printable(name), rule))

    def _notice(self, stem: str, topic: str) -> None:
        self.remarks.append(Notice(self._prefix + stem, topic))


def _safe_name(name: str) -> str:
    """Return a member's path in a form that cannot lead out of a folder: relative, and with each `..` escaped."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    return "/".join("%2E%2E" if part == ".." else part for part in parts)
