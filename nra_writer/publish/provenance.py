"""How an archive was made, as far as that may be published, and the manifest that makes it again."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

import msgspec
from blake3 import blake3
from msgspec import Struct, inspect

from nra_writer.archive.keys import Key, reading_key
from nra_writer.build.plan import Plan
from nra_writer.errors import PublishError
from nra_writer.manifest import Manifest
from nra_writer.manifest.load import parse_manifest
from nra_writer.publish.catalogue import Build
from nra_writer.storage.hub_address import is_remote, public_address

# The sections of a manifest that decide an archive's bytes.
_SECTIONS = ("source", "normalize", "archive", "quality")
_LIBRARIES = (
    "nra-pipeline", "blake3", "cryptography", "datasets", "msgspec", "numpy", "pillow", "pyarrow", "pyfastcdc",
    "soundfile", "soxr", "tokenizers", "zstandard",
)  # fmt: skip


def provenance(plan: Plan) -> Build:
    manifest, origin = plan.manifest, public_address(plan.listing.origin)
    key = key_of(manifest, plan.key_fingerprint)
    labels = {str(name) for feature in plan.listing.features.values() for name in feature.get("names", ())}
    labels.update(manifest.source.label_names or ())

    def is_secret(text: str) -> bool:
        return key is not None and (manifest.archive.opaque_names or not labels.isdisjoint(_words(text)))

    settings: dict[str, dict[str, Any]] = {name: {} for name in _SECTIONS}
    withheld = []
    for name in _SECTIONS:
        for field in msgspec.structs.fields(section := getattr(manifest, name)):
            value, path = getattr(section, field.name), f"{name}.{field.encode_name}"
            # The fingerprint stands for the key, and the commit for the revision.
            if path in ("archive.key", "source.revision"):
                continue
            texts = [] if name == "archive" else list(_users_text(value, field))
            if any(_is_private(text, path) or is_secret(text) for text in texts):
                withheld.append(path)
            else:
                settings[name][field.encode_name] = msgspec.json.decode(msgspec.json.encode(value))
    return Build(
        manifest=manifest.name,
        source=next((name for name in _names_of(origin) if not is_secret(name) and not _is_private(name)), None),
        source_id=_source_id(origin, manifest.source.config, key),
        commit=plan.listing.commit,
        recipe=plan.recipe,
        limit=plan.limit,
        settings=settings,
        withheld=withheld,
        libraries=library_versions(),
    )


def key_of(manifest: Manifest, fingerprint: str | None) -> Key | None:
    """A manifest may name a key file that lies where no reader would look."""
    return reading_key(fingerprint, manifest.archive.key, address=manifest.file_name) if fingerprint else None


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def recorded_manifest(build: Build, local: Manifest | None, where: str) -> Manifest:
    """The manifest of a recorded build. `local` supplies what was withheld, and where the key and the workers are."""
    if build.withheld and local is None:
        raise PublishError(
            f"{where} was built with settings that are not published ({', '.join(build.withheld)}). "
            f"Put the manifest {build.manifest} where it can be found."
        )
    document = {name: dict(build.settings.get(name, {})) for name in _SECTIONS}
    for name, section in document.items():
        # We record no such thing, and a stranger's catalogue must not choose which of this machine's files are read.
        for key, value in section.items():
            if any(_is_private(text, f"{name}.{key}") for text in _strings(value)):
                raise PublishError(f"{where}: the recorded {name}.{key} names a local file, so it is not rebuilt.")
    own = msgspec.json.decode(msgspec.json.encode(local)) or {}
    for path in ("archive.key", *build.withheld):
        name, _, key = path.partition(".")
        if name in document:
            document[name][key] = own.get(name, {}).get(key)
    if not document["archive"].get("encrypt", True):
        document["archive"]["key"] = None
    document["source"]["revision"] = build.commit
    # Whatever was rejected then is rejected now.
    return parse_manifest(
        {"name": build.manifest, "max_rejected": "100%", "run": own.get("run", {}), **document}, where
    )


def _names_of(origin: str) -> Iterator[str]:
    """The fullest first."""
    yield origin
    if repo := re.match(r"hf://(datasets/)?[\w.-]+/[\w.-]+", origin):
        yield repo[0]


def _source_id(origin: str, config: str | None, key: Key | None) -> str:
    # A pattern that takes in more shards, or a longer list of them, names the same source.
    stem = re.split(r"[{*?\[]|, ", origin, maxsplit=1)[0].rstrip("/")
    named = f"{stem}\n{config or ''}".encode(errors="replace")
    return blake3(named, key=key.derive("catalogue") if key else None).hexdigest(16)


def _users_text(value: Any, field: msgspec.structs.FieldInfo) -> Iterator[str]:
    """The strings in a setting that the user made up: not its default, and not one of its fixed choices."""
    if isinstance(value, Struct):
        for inner in msgspec.structs.fields(value):
            yield from _users_text(getattr(value, inner.name), inner)
    elif value != field.default:
        choices = set(_choices(inspect.type_info(field.type)))
        yield from (text for text in _strings(msgspec.to_builtins(value)) if text not in choices)


def _choices(kind: inspect.Type) -> Iterator[object]:
    if isinstance(kind, inspect.LiteralType):
        yield from kind.values
    elif isinstance(kind, inspect.Metadata):
        yield from _choices(kind.type)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _choices(member)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.items() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _is_private(text: str, setting: str = "") -> bool:
    """A local path, or a URL with a password or a query."""
    if is_remote(text):
        return text != public_address(text)
    if setting == "source.path":
        return bool(text)
    return bool(re.match(r"(~|\.\.?)?/.|file:", text)) or ("/" in text.strip("/") and os.path.exists(text))


def _words(text: str) -> set[str]:
    """The names in a path, a pattern or a list of them."""
    parts = [part.strip() for part in re.split(r"[/{},*]", text)]
    return {text, *parts, *(part.partition(".")[0] for part in parts)}
