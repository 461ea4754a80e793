"""The type that Collate first gave each field. It lies in shared memory, so that a loader's workers all agree on it."""

from contextlib import suppress
from typing import Any

import torch
from blake3 import blake3

# What a field has in a batch: a tensor of one dtype, or a list.
FieldType = torch.dtype | type[list[Any]]

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_TYPES: list[FieldType] = [list, *_DTYPES]
_SLOTS = 4096
_TYPE_BITS = 8


class FieldTypes:
    """A hash table whose every slot holds a field's hash and its type's number, so that one write fills it."""

    def __init__(self) -> None:
        self._table = torch.zeros(_SLOTS, dtype=torch.int64, device="cpu")
        # A machine with no shared memory has no workers either.
        with suppress(RuntimeError):
            self._table.share_memory_()  # type: ignore[no-untyped-call]

    def settle(self, field: str, proposed: FieldType) -> FieldType:
        """Return the type that is recorded for a field. If there is none yet, record `proposed` and return that."""
        slots = self._table.numpy()
        # Adding 1 keeps the hash from being 0, which marks an empty slot.
        field_hash = int.from_bytes(blake3(field.encode(errors="surrogatepass")).digest(6)) + 1
        for probe in range(field_hash, field_hash + _SLOTS):
            slot = probe % _SLOTS
            if not slots[slot]:
                slots[slot] = field_hash << _TYPE_BITS | _TYPES.index(proposed)
            # The slot is read again, since another worker may have written to it too.
            owner, type_number = divmod(int(slots[slot]), 1 << _TYPE_BITS)
            if owner == field_hash:
                return _TYPES[type_number]
        # The table is full, so this field goes unchecked.
        return proposed
