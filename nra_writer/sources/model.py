"""Model weights in safetensors, with their configs and tokenizers. A sample is a file."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import msgspec

from nra_reader.batching import batched_by_size
from nra_reader.errors import SourceError
from nra_reader.format.values import decode_json
from nra_reader.limits import MAX_CATALOGUE_BYTES
from nra_writer.formats import split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Blob, Kind, Record, Sample, Skip
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.changes import ListedFile, require_unchanged
from nra_writer.sources.files import SHARD_BYTES, SourceFile, SourceFiles

_OTHER_WEIGHTS = re.compile(
    r"(.*/)?(onnx|openvino|coreml)/.*|.*\.(bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|tflite|gguf)(\.index\.json)?"
)
INDEX_ENDING = ".safetensors.index.json"
_PART = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """List a model's files as shards. Raise if it has no safetensors file, or lacks a part of its weights."""
    listing = Listing([], found.origin, found.commit, remarks=found.remarks)
    files = found.files
    # A Hub repo holds one model in several formats, and only safetensors is kept. A local folder of checkpoints holds
    # optimizers in those formats, which must be kept.
    if found.commit and not settings.include:
        listing.remarks += [
            Skip(file.name, "weights in another format") for file in files if _OTHER_WEIGHTS.fullmatch(file.name)
        ]
        files = [file for file in files if not _OTHER_WEIGHTS.fullmatch(file.name)]
    if not any(map(_is_weights, files)):
        raise SourceError(
            f"{found.origin} has no .safetensors file. Convert the weights, or set source.kind to folder "
            "to store the files as they are.",
            settings=["kind"],
        )
    if not (settings.include or settings.exclude):
        _require_every_part(files, found.origin)
    for shard_files in batched_by_size(files, lambda file: file.size, SHARD_BYTES):
        shard = Shard(
            name=max(shard_files, key=lambda file: file.size).name,
            kind="model",
            split=settings.split,
            size=sum(file.size for file in shard_files),
            version=version_of([(file.name, file.size, file.stamp) for file in shard_files]),
            spec=msgspec.to_builtins(shard_files),
            downloads=tuple(download for file in shard_files for download in file.downloads),
        )
        listing.shards.append(shard)
    return listing


def listed_files(shard: Shard) -> list[ListedFile]:
    """Return the local files that a shard reads, as the listing saw them."""
    return [listed for file in msgspec.convert(shard.spec, list[SourceFile]) for listed in file.listed]


def read(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    """Yield a sample for each of a shard's files.

    A model with a file missing is of no use, so a bad file of weights stops the build, and is not just rejected.
    """
    for file in msgspec.convert(shard.spec, list[SourceFile]):
        require_unchanged(file.listed)
        kind: Kind = "weights" if _is_weights(file) else "binary"
        with ExitStack() as scratch:
            content = file.content(local, scratch)
            fault = weights_fault(content) if kind == "weights" else None
            if fault:
                raise SourceError(
                    f"{file.name} is cut short or is no safetensors file ({fault}). Save or fetch it again."
                )
            yield Sample(file.name, shard.split, {"file": Blob(kind, file.name, content)})


def weights_fault(content: bytes | Path) -> str | None:
    """Return why the content is no valid safetensors file, or None if it is one."""
    from safetensors import SafetensorError, deserialize, safe_open

    try:
        if isinstance(content, bytes):
            deserialize(content)  # type: ignore[no-untyped-call]
            return None
        with safe_open(content, "numpy"):
            return None
    except SafetensorError as error:
        return str(error)


def parts_named_by(index: SourceFile) -> list[str]:
    """Return the source's names for the weight files that a `*.safetensors.index.json` lists."""
    with index.open() as file:
        try:
            parts = msgspec.convert(decode_json(file.read(MAX_CATALOGUE_BYTES))["weight_map"], dict[str, str])
        except (ValueError, KeyError, TypeError):
            raise SourceError(f"{index.name} has no weight_map that can be read. Save or fetch it again.") from None
    return sorted({posixpath.join(posixpath.dirname(index.name), part) for part in parts.values()})


def _is_weights(file: SourceFile) -> bool:
    return split_extension(file.name)[1] == "safetensors"


def _require_every_part(files: list[SourceFile], origin: str) -> None:
    """Raise if a weight file is missing that an index names, or that a name like `-00001-of-00003` implies."""
    names = {file.name for file in files}
    for index in (file for file in files if file.name.endswith(INDEX_ENDING)):
        missing = sorted(set(parts_named_by(index)) - names)
        if missing:
            raise SourceError(f"{origin} lacks {missing[0]}, which {index.name} names. Name the model's whole folder.")
    matches = filter(None, map(_PART.fullmatch, names))
    series = {(match[1], match[3], int(match[4])) for match in matches}
    for prefix, suffix, count in sorted(series):
        # Most tools count from one, and some from zero.
        first = 0 if f"{prefix}00000{suffix}" in names else 1
        parts = [f"{prefix}{number:05d}{suffix}" for number in range(first, first + count)]
        missing = [name for name in parts if name not in names]
        if missing:
            raise SourceError(
                f"{origin} lacks {missing[0]}, a part of its weights. Name the model's whole folder, or fetch it "
                "again. To store only some parts, list them in source.include.",
                settings=["include"],
            )
