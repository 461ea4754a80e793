"""Turns text into rows of token ids, all of one length.

A shard's documents are joined in order, each followed by the separator, and cut into rows. No row spans two shards,
and shards do not depend on the workers, so neither do the rows.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from nra_reader.batching import batched_by_size
from nra_reader.errors import UsageError
from nra_reader.limits import MiB
from nra_writer.manifest.normalize import TokenSettings
from nra_writer.sample import Added, Notice, Record, Reject, Sample, Skip
from nra_writer.transforms.tokenizer import ids_of_document, load_for_documents
from nra_writer.usercode.values import value_of

FIELD = "input_ids"


def tokenized(records: Iterable[Record], settings: TokenSettings) -> Iterator[Record]:
    """Replace a shard's documents with samples that each hold one row of `settings.length` token ids.

    Each document becomes a Skip, and each row comes with an Added, so that the counts of records add up. The rows take
    their keys and split from the shard's first document. Other records pass through.
    """
    tokenizer, end_of_text = load_for_documents(settings)
    separator = [] if settings.separator is False else [end_of_text]
    length = settings.length
    # The ids that do not fill a row yet.
    waiting = np.empty(0, np.int64)
    row_count = 0
    first_document: Sample | None = None

    def row(ids: "np.ndarray") -> Iterator[Record]:
        """Yield the next row as a numbered sample, after the Added record that counts it."""
        nonlocal row_count
        assert first_document is not None
        yield Added(first_document.key, 1)
        yield Sample(f"{first_document.key}-{row_count:06d}", first_document.split, {FIELD: ids})
        row_count += 1

    documents = (_with_text(record, settings.field) for record in records)
    for batch in batched_by_size(documents, lambda document: len(document[1]), MiB, 1024):
        texts = [text for record, text in batch if type(record) is Sample]
        for record, _ in batch:
            if type(record) is Sample:
                if first_document is None:
                    first_document = record
                record = Skip(record.key, "a document that became rows of tokens")
            yield record
        encoded = (ids_of_document(tokenizer, text) + separator for text in texts)
        waiting = np.concatenate([waiting, np.fromiter(chain.from_iterable(encoded), np.int64)])
        in_full_rows = len(waiting) - len(waiting) % length
        for ids in waiting[:in_full_rows].reshape(-1, length):
            yield from row(ids)
        waiting = waiting[in_full_rows:]
    if first_document and len(waiting):
        if settings.remainder == "pad":
            yield from row(np.pad(waiting, (0, length - len(waiting)), constant_values=end_of_text))
        outcome = "filled up with the separator" if settings.remainder == "pad" else "dropped"
        yield Notice(first_document.key, f"a shard's last row of tokens, which was short, {outcome}")


def _with_text(record: Record, field: str) -> tuple[Record, str]:
    """Return a record with the text to tokenize from its `field`, which is "" for a record that is no sample.

    A sample whose field is not valid text becomes a Reject. A sample without the field raises UsageError.
    """
    if type(record) is not Sample:
        return record, ""
    if field not in record.fields:
        raise UsageError(
            f'The sample {record.key!r} has no field "{field}" (it has: {", ".join(record.fields)}). '
            "Set normalize.tokens.field to the one that holds the text."
        )
    text = value_of(record.fields[field])
    if not isinstance(text, str):
        return Reject(record.key, f'its "{field}" is not text'), ""
    try:
        text.encode()
    except UnicodeEncodeError:
        return Reject(record.key, f'its "{field}" is not valid Unicode'), ""
    return record, text
