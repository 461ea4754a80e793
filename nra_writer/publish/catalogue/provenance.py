"""How an archive was made, as far as that may be published, and the manifest that makes it again."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import msgspec
from blake3 import blake3
from msgspec import UNSET, Struct, UnsetType, inspect
from msgspec.structs import replace

from nra_reader.errors import PublishError
from nra_reader.format.keys import Key
from nra_reader.storage.addresses import is_hub, is_remote, parse_hub_address, public_address
from nra_writer.manifest import Manifest
from nra_writer.manifest.load import parse_manifest
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.manifest.source import KINDS
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.signatures import signature_of
from nra_writer.publish.catalogue.history import recorded_labels
from nra_writer.publish.catalogue.schema import Build
from nra_writer.publish.catalogue.sealing import sealed, unsealed

# The sections of a manifest that decide an archive's bytes.
_SECTIONS = ("source", "normalize", "archive", "quality")
_SETTINGS = "record of the settings"
_READING = "record of the reading"
_LIBRARIES = (
    "nra-pipeline", "av", "blake3", "cryptography", "datasets", "msgspec", "numpy", "pillow", "pyarrow", "pyfastcdc",
    "soundfile", "soxr", "tokenizers", "zstandard",
)  # fmt: skip
# A new version of one of these may give other bytes for that section of `normalize`.
_CONVERTING_LIBRARIES = (
    ("images", "pillow"), ("tensors", "pillow"), ("audio", "av"), ("audio", "soundfile"), ("audio", "soxr"),
)  # fmt: skip
# Inspecting a type takes milliseconds, and a build asks about the same few many times.
_type_info = cache(inspect.type_info)


def provenance(plan: Plan) -> Build:
    """Return the catalogue's record of how the planned archive is built, without what must not be published.

    A *private* setting, such as a local path, is left out. A *secret* setting would reveal names or labels that the
    encryption hides, and is sealed with the archive's key. The record lists both kinds as withheld.
    """
    # The job's settings name a tokenizer by its commit.
    manifest = replace(plan.manifest, normalize=plan.context.normalize)
    origin = public_address(plan.listing.origin)
    key = key_of(plan)
    labels = {str(name) for feature in plan.listing.features.values() for name in feature.get("names", ())}
    labels.update(manifest.source.label_names or ())

    def is_secret(text: str) -> bool:
        """Return whether the archive is encrypted and either hides all names or has a label that the text names."""
        return key is not None and (manifest.archive.hides_names or not labels.isdisjoint(_words(text)))

    settings: dict[str, dict[str, Any]] = {name: {} for name in _SECTIONS}
    private_paths = []
    secret_settings = {}
    for name in _SECTIONS:
        section = getattr(manifest, name)
        for field in msgspec.structs.fields(section):
            value = getattr(section, field.name)
            path = f"{name}.{field.encode_name}"
            # The fingerprint stands for the key, and the commit for the revision.
            if path in ("archive.key", "source.revision"):
                continue
            texts = [] if name == "archive" else list(_users_text(value, field))
            if path == "source.kind" and value in KINDS:
                texts = []
            json_value = msgspec.json.decode(msgspec.json.encode(value))
            if any(_is_private(text, path) for text in texts):
                private_paths.append(path)
            elif any(map(is_secret, texts)):
                secret_settings[path] = json_value
            else:
                settings[name][field.encode_name] = json_value
    transform = manifest.transform
    if transform and is_secret(transform):
        secret_settings["transform"] = transform
        transform = None
    public_source_names = (name for name in _names_of(origin) if not is_secret(name) and not _is_private(name))
    sealed_settings = sealed(msgspec.json.encode(secret_settings), key, _SETTINGS) if secret_settings else UNSET
    return Build(
        manifest=manifest.name,
        source=next(public_source_names, None),
        source_id=_digest(key, _stem(origin), manifest.source.config),
        commit=plan.listing.commit,
        source_version=source_version(plan),
        recipe=recipe_of(plan),
        limit=plan.limit,
        settings=settings,
        withheld=[*private_paths, *secret_settings, *manifest.edits],
        sealed_settings=sealed_settings,
        libraries=library_versions(),
        transform=transform or UNSET,
        conversion=conversion_of(plan),
        cut_by_name=plan.may_cut_by_name or UNSET,
        label_names=recorded_labels(plan.label_names, key),
        reading=_recorded_reading(plan.listing.reading, key),
    )


def _recorded_reading(reading: bytes, key: Key | None) -> str | UnsetType:
    """Return how the source was read, as the catalogue stores it: sealed if there is a key, and UNSET if empty."""
    if not reading:
        return UNSET
    return sealed(reading, key, _READING) if key else reading.decode()


def reading_of(build: Build, key: Key | None) -> bytes:
    """Return the JSON that says how a build read its source, or no bytes. `key` is the archive's own, if any."""
    if not build.reading:
        return b""
    return unsealed(build.reading, key, _READING) if key else build.reading.encode()


def revealed(build: Build, key: Key | None) -> Build:
    """Return the build's record with its sealed settings unsealed by `key`. Private settings stay withheld."""
    if not build.sealed_settings:
        return build
    secret_settings = msgspec.json.decode(unsealed(build.sealed_settings, key, _SETTINGS))
    withheld = [path for path in build.withheld if path not in secret_settings]
    transform = secret_settings.pop("transform", build.transform)
    settings = {section: dict(values) for section, values in build.settings.items()}
    for path, value in secret_settings.items():
        section, _, name = path.partition(".")
        settings.setdefault(section, {})[name] = value
    return replace(build, settings=settings, withheld=withheld, transform=transform, sealed_settings=UNSET)


def conversion_of(plan: Plan) -> str:
    """Return a hash of all that changes a sample on its way from the source, or "" if the build changes nothing.

    It covers the `normalize` settings, the libraries that carry them out, and the transform. Two builds with the same
    hash store a sample of the source with the same content.
    """
    context = plan.context
    if not context.converts:
        return ""
    settings = msgspec.to_builtins(replace(context.normalize, check="none"))
    versions = library_versions()
    libraries = [versions.get(name) for section, name in _CONVERTING_LIBRARIES if settings[section]]
    transform_version = context.transform.version if context.transform else None
    return signature_of(settings, libraries, transform_version)


def recorded_conversion(build: Build) -> str | None:
    """Return a recorded build's `conversion_of` hash, which is "" if the build did not convert its samples.

    An older record lacks the hash. If its settings show that samples were converted, the result is None, for an unknown
    conversion.
    """
    if build.conversion is not UNSET:
        return build.conversion
    has_transform = build.transform or "transform" in build.withheld
    sections = (field.name for field in msgspec.structs.fields(NormalizeSettings) if field.name != "check")
    return None if has_transform or any(normalizes(build, section) for section in sections) else ""


def normalizes(build: Build, section: str) -> bool:
    """Return whether a recorded build had this section of `normalize` set, even if its value is withheld."""
    return bool(build.settings.get("normalize", {}).get(section)) or f"normalize.{section}" in build.withheld


def source_version(plan: Plan) -> str:
    """Return a hash of the source's shards and their versions, which changes whenever the source's files do."""
    return _digest(key_of(plan), [(shard.name, shard.split, shard.version) for shard in plan.listing.shards])


def recipe_of(plan: Plan) -> str:
    """Return the catalogue's hash of the source's files, the settings and the key. Equal hashes need no new build."""
    return _digest(key_of(plan), plan.recipe)


def made_alike(plain: Build | None, encrypted: Build | None, key: Key | None) -> bool:
    """Return whether a plain and an encrypted build read the same source files with the same settings.

    `key` is the encrypted archive's. A setting that a record withholds counts as equal, and of the `archive` section
    only `drop_duplicates` counts, since the rest does not change the samples.
    """
    if plain is None or encrypted is None or key is None:
        return False
    if _keyed(key, plain.source_version) != encrypted.source_version:
        return False
    encrypted = revealed(encrypted, key)
    for section, values in plain.settings.items():
        encrypted_values = encrypted.settings.get(section, {})
        for name, value in values.items():
            affects_samples = section != "archive" or name == "drop_duplicates"
            if affects_samples and encrypted_values.get(name, value) != value:
                return False
    if encrypted.transform and encrypted.transform != plain.transform:
        return False
    return plain.limit == encrypted.limit


def at_commit(manifest: Manifest, commit: str | None) -> Manifest:
    """Return the manifest with its Hub source pinned to `commit`, or unchanged if that is None."""
    if commit is None:
        return manifest
    source = manifest.source
    paths = []
    for path in source.paths:
        if is_hub(path):
            # An address may name a revision of its own, which must give way to the commit.
            path = str(parse_hub_address(path)._replace(revision=None))
        paths.append(path)
    path_setting = paths[0] if isinstance(source.path, str) and paths else paths
    return replace(manifest, source=replace(source, path=path_setting, revision=commit))


def key_of(plan: Plan) -> Key | None:
    """Return the encryption key of the planned archive, or None if it is plain."""
    return plan.context.crypto().key


@cache
def library_versions() -> dict[str, str]:
    """Return the version of each installed library that can affect an archive's bytes, by name."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def recorded_manifest(build: Build, local: Manifest | None, where: str) -> Manifest:
    """Return a manifest that repeats a recorded build. `where` names the archive in errors.

    The user's own manifest, `local`, supplies the withheld settings, the key's name and the `run` section. A catalogue
    may be a stranger's, so a record is refused if it names a local file, or code that `local` does not name too.
    """
    if build.withheld and local is None:
        raise PublishError(
            f"{where} was built with settings that are not published ({', '.join(build.withheld)}). "
            f"Put the manifest {build.manifest} where it can be found."
        )
    document = {name: dict(build.settings.get(name, {})) for name in _SECTIONS}
    for name, section in document.items():
        # We never record a local path, and a stranger's catalogue must not choose which local files are read.
        for setting, value in section.items():
            if any(_is_private(text, f"{name}.{setting}") for text in _strings(value)):
                raise PublishError(f"{where}: the recorded {name}.{setting} names a local file, so it is not rebuilt.")
    local_document = msgspec.json.decode(msgspec.json.encode(local)) or {}
    for path in ("archive.key", *build.withheld):
        name, _, setting = path.partition(".")
        if name in document:
            document[name][setting] = local_document.get(name, {}).get(setting)
    if not document["archive"].get("encrypt", True):
        document["archive"]["key"] = None
    # The rebuild rejects the same samples as the first build did, so no limit on rejects may stop it.
    top_level = {"name": build.manifest, "max_rejected": "100%", "run": local_document.get("run", {})}
    top_level["transform"] = (
        local_document.get("transform") if "transform" in build.withheld else build.transform or None
    )
    top_level |= {key: local_document.get(key) for key in ("columns", "update", "drop") if key in build.withheld}
    manifest = parse_manifest(top_level | document | {"python_path": local_document.get("python_path")}, where)
    if manifest.code and (local is None or manifest.code != local.code):
        raise PublishError(
            f"{where} was built with code of its publisher's ({', '.join(manifest.code.values())}), and a catalogue "
            f"never chooses what code runs. If you trust it, name the same in your own manifest {build.manifest}."
        )
    return at_commit(manifest, build.commit)


def _names_of(origin: str) -> Iterator[str]:
    """Yield the ways to name a source in public, the fullest first: its address, and then just its Hub repo."""
    yield origin
    if match := re.match(r"hf://(datasets/)?[\w.-]+/[\w.-]+", origin):
        yield match[0]


def _stem(origin: str) -> str:
    """Return a source's address up to its first wildcard, or the first address of a list.

    A pattern that takes in more shards, or a longer list of them, then still names the same source.
    """
    return re.split(r"[{*?\[]|, ", origin, maxsplit=1)[0].rstrip("/")


def _digest(key: Key | None, *inputs: Any) -> str:
    """Return a hash of the inputs. It is keyed for an encrypted archive, so that nobody can test a guess at them."""
    return _keyed(key, signature_of(*inputs))


def _keyed(key: Key | None, signature: str) -> str:
    """Return a keyed hash of the signature, or the signature itself if there is no encryption key."""
    return blake3(signature.encode(), key=key.derive("catalogue")).hexdigest(16) if key else signature


def _users_text(value: Any, field: msgspec.structs.FieldInfo) -> Iterator[str]:
    """Yield the strings in a setting that the user made up. Its default and its fixed choices reveal nothing."""
    if isinstance(value, Struct):
        for inner in msgspec.structs.fields(value):
            yield from _users_text(getattr(value, inner.name), inner)
    elif value != field.default:
        choices = set(_choices(_type_info(field.type)))
        yield from (text for text in _strings(msgspec.to_builtins(value)) if text not in choices)


def _choices(kind: inspect.Type) -> Iterator[object]:
    """Yield every value that a `Literal` in this type allows, looking through unions and annotations."""
    if isinstance(kind, inspect.LiteralType):
        yield from kind.values
    elif isinstance(kind, inspect.Metadata):
        yield from _choices(kind.type)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _choices(member)


def _strings(value: Any) -> Iterator[str]:
    """Yield every string in a nested value, including the keys of its dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings(list(value.items()))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _strings(inner)


def _is_private(text: str, setting: str = "") -> bool:
    """Return whether a setting's text must never be published: a local path, or a URL with a password or a query.

    The options of a user's own source may be either, so they always count. `setting` is a name such as `source.path`.
    """
    if setting == "source.options":
        return True
    if is_remote(text):
        return text != public_address(text)
    if setting == "source.path":
        return bool(text)
    starts_like_path = bool(re.match(r"(~|\.\.?)?/.|file:", text))
    return starts_like_path or ("/" in text.strip("/") and os.path.exists(text))


def _words(text: str) -> set[str]:
    """Return the text and each name in it, with and without its extension, to be compared with the labels.

    The text is a path, a pattern or a list of them.
    """
    parts = [part.strip() for part in re.split(r"[/{},*()]", text)]
    return {text, *parts, *(part.partition(".")[0] for part in parts)}
