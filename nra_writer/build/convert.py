"""The first step: a worker turns one shard into a part."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from nra_writer.archive.described import DIGEST_BYTES, Described, DescribedFile
from nra_writer.archive.part import PartTable, PartWriter
from nra_writer.archive.sample_files import files_of
from nra_writer.build import receipts
from nra_writer.build.plan import Job, Order
from nra_writer.build.receipts import PartReceipt, Tally
from nra_writer.build.remarks import Remarks
from nra_writer.files import written_aside
from nra_writer.normalize import normalized
from nra_writer.sample import Reject, Sample
from nra_writer.sources import read_shard


class Converted(Struct):
    tally: Tally
    # What it takes in the work folder.
    size: int


def convert(job: Job, order: Order, downloaded: Mapping[str, Path]) -> Converted:
    remarks, drops = Remarks(order.shard.name), order.drops
    with written_aside(job.work.part_file(order.signature, "blocks")) as file:
        writer = PartWriter(file, job.crypto(), order.shard.split, job.naming, job.threads)
        for row, sample in enumerate(_samples(job, order, downloaded, remarks)):
            if row in drops:
                remarks.drop(sample.key, drops[row])
            elif reason := writer.add(sample):
                remarks.add(Reject(sample.key, reason))
        table = writer.finish()
    tally = remarks.tally
    table.rejects, table.dropped, tally.samples = remarks.rejects, tally.dropped, table.samples
    # A trial may have stopped anywhere in the shard.
    cut_short = order.take is not None and table.samples >= order.take
    tally.source_bytes = sum(size for *_, size in table.chunks) if cut_short else order.shard.size
    path = job.work.part_file(order.signature, "receipt")
    receipts.save(path, PartReceipt(tally, bytes(remarks.lines), msgspec.Raw(msgspec.msgpack.encode(table))))
    return Converted(tally, sum(table.block_sizes) + path.stat().st_size)


def reuse_part(job: Job, order: Order) -> Converted | None:
    """The part that an earlier run made, if every block of it is still whole."""
    path = job.work.part_file(order.signature, "receipt")
    blocks = job.work.part_file(order.signature, "blocks")
    if (receipt := receipts.load(path, PartReceipt)) is None or not blocks.exists():
        return None
    table = table_of(receipt)
    with blocks.open("rb") as file:
        if any(crc32(file.read(size)) != crc for size, crc in zip(table.block_sizes, table.block_crcs, strict=True)):
            return None
    return Converted(receipt.tally, sum(table.block_sizes) + path.stat().st_size)


def table_of(receipt: PartReceipt) -> PartTable:
    return msgspec.msgpack.decode(receipt.table, type=PartTable)


def survey_path(job: Job, order: Order) -> Path:
    return job.work.first_pass / f"{order.signature}.survey"


def survey_shard(job: Job, order: Order, downloaded: Mapping[str, Path]) -> Converted:
    """The first pass: hash and fingerprint a shard's samples, and store none of them."""
    from nra_writer.quality.survey import write_survey

    remarks, crypto = Remarks(order.shard.name), job.crypto()

    def describe(sample: Sample) -> Described:
        try:
            label, blobs, _ = files_of(sample, job.naming)
        except ValueError:
            # The second pass rejects it. Here it only holds its row.
            return Described(ascii(sample.key), order.shard.split, None, [])
        files = []
        for name, blob in blobs:
            if isinstance(blob.content, bytes):
                size, digest = len(blob.content), crypto.chunk_hash(blob.content)
            else:
                size, digest = blob.content.stat().st_size, bytes.fromhex(receipts.hash_of_file(blob.content))
            files.append(DescribedFile(name, blob.kind, size, digest[:DIGEST_BYTES], blob.facts))
        return Described(sample.key, order.shard.split, label, files)

    path = survey_path(job, order)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_survey(path, map(describe, _samples(job, order, downloaded, remarks)))
    receipts.save(path.with_suffix(".receipt"), _Surveyed(receipts.hash_of_file(path)))
    return Converted(remarks.tally, path.stat().st_size)


def reuse_survey(job: Job, order: Order) -> Converted | None:
    path = survey_path(job, order)
    receipt = receipts.load(path.with_suffix(".receipt"), _Surveyed)
    return Converted(Tally(), path.stat().st_size) if receipt and receipt.hash == receipts.hash_of_file(path) else None


class _Surveyed(Struct):
    hash: str


def _samples(job: Job, order: Order, downloaded: Mapping[str, Path], remarks: Remarks) -> Iterator[Sample]:
    def all_samples() -> Iterator[Sample]:
        records = read_shard(order.shard, job.source, downloaded)
        for record in normalized(records, job.normalize, fingerprints=job.fingerprints):
            if isinstance(record, Sample):
                yield record
            else:
                remarks.add(record)

    return islice(all_samples(), order.take)
