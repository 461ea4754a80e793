"""What the catalogue keeps for an archive's next build: its list of labels, and a receipt for each volume."""

import msgspec
from msgspec import UNSET, UnsetType

from nra_reader.errors import PublishError
from nra_reader.format.keys import Key
from nra_writer.pipeline.state.receipts import ShortReceipt
from nra_writer.publish.catalogue.schema import Build, CatalogueEntry
from nra_writer.publish.catalogue.sealing import sealed, unsealed
from nra_writer.publish.targets.base import CATALOGUE

_LABELS = "list of labels"
_RECEIPT = "receipt of a volume"


def recorded_labels(names: list[str], key: Key | None) -> list[str] | str | UnsetType:
    """Return the label names as the catalogue stores them: sealed if there is a key, and UNSET if there are none."""
    if not names:
        return UNSET
    return sealed(msgspec.json.encode(names), key, _LABELS) if key else names


def labels_of(build: Build, key: Key | None) -> list[str]:
    """Return the label names that a build recorded. An encrypted archive's are unsealed with its `key`."""
    if not isinstance(build.label_names, str):
        return build.label_names or []
    try:
        return msgspec.json.decode(unsealed(build.label_names, key, _LABELS), type=list[str])
    except msgspec.MsgspecError:
        raise PublishError(f"{CATALOGUE}: its {_LABELS} is damaged. Restore it from history or a backup.") from None


def recorded_receipt(receipt: ShortReceipt | None, key: Key | None) -> str | UnsetType:
    """Return a volume's receipt as the catalogue stores it, sealed with the archive's key, or UNSET for none."""
    return sealed(msgspec.msgpack.encode(receipt), key, _RECEIPT) if receipt else UNSET


def receipts_of(entry: CatalogueEntry, key: Key | None) -> list[ShortReceipt]:
    """Return the receipts of the entry's volumes, by which the next build can reuse those volumes.

    A receipt that is damaged, or sealed under another key, is left out, so its volume is built again.
    """
    receipts = []
    for volume in entry.volumes:
        try:
            receipts.append(msgspec.msgpack.decode(unsealed(volume.receipt or "", key, _RECEIPT), type=ShortReceipt))
        except (PublishError, msgspec.MsgspecError):
            continue
    return receipts
