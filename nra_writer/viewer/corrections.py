"""The labels and the drops that are chosen on the page, and the two files in which `edit` takes them."""

import csv
import io

from msgspec import Struct

from nra_reader.errors import UsageError
from nra_reader.format.records import KEY_FIELD
from nra_writer.viewer.finding import SampleFinder

LABELS_FILE = "labels.csv"
DROP_FILE = "drop.txt"


class Correction(Struct, frozen=True):
    """What is to become of the sample at a position. With neither a label nor a drop, it stays as it is."""

    position: int
    label: str | None = None
    drop: bool = False


class Corrections:
    """Holds the corrections in memory, so that they outlast a reload of the page."""

    def __init__(self, finder: SampleFinder) -> None:
        self._finder = finder
        self._by_position: dict[int, tuple[str, Correction]] = {}
        self._saved = {name: self._content_of(name) for name in (LABELS_FILE, DROP_FILE)}

    def listed(self) -> list[Correction]:
        """Return the corrections in the order of their samples."""
        return [correction for _, (_, correction) in sorted(self._by_position.items())]

    def put(self, correction: Correction) -> Correction:
        """Check a correction, and keep it in place of the sample's last. Return it as it is kept."""
        (heading,) = self._finder.headings([correction.position])
        label = None if correction.label in ("", heading.label) else correction.label
        if label is not None:
            if self._finder.label_field is None:
                raise UsageError("This archive has no labels to change.")
            if self._finder.label_names and label not in self._finder.label_names:
                raise UsageError(f"There is no class {label!r}.")
        if correction.drop and heading.key.strip().splitlines() != [heading.key]:
            raise UsageError(
                f"{DROP_FILE} cannot hold a key with a line break, or a space at either end. Use `edit --drop KEY`."
            )
        kept = Correction(correction.position, label, correction.drop)
        if label is None and not correction.drop:
            self._by_position.pop(correction.position, None)
        else:
            self._by_position[correction.position] = heading.key, kept
        return kept

    def save(self, name: str) -> bytes:
        """Return the content of one of the two files, and count it as saved."""
        self._saved[name] = self._content_of(name)
        return self._saved[name]

    def unsaved_files(self) -> list[str]:
        return [name for name, saved in self._saved.items() if saved != self._content_of(name)]

    def _content_of(self, name: str) -> bytes:
        corrections = [keyed for _, keyed in sorted(self._by_position.items())]
        if name == DROP_FILE:
            return "".join(f"{sample_key}\n" for sample_key, correction in corrections if correction.drop).encode()
        table = io.StringIO()
        writer = csv.writer(table, quoting=csv.QUOTE_ALL)
        writer.writerow([KEY_FIELD, self._finder.label_field])
        writer.writerows(
            [sample_key, correction.label] for sample_key, correction in corrections if not correction.drop
        )
        return table.getvalue().encode()
