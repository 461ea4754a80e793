"""How an archive was made, as far as that may be published, and the manifest that makes it again."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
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
    "nra-pipeline", "blake3", "cryptography", "datasets", "msgspec", "numpy", "pillow", "pyarrow", "pyfastcdc",
    "soundfile", "soxr", "tokenizers", "zstandard",
)  # fmt: skip
# A new version of one of these may give other bytes for that section of `normalize`.
_CONVERTING_LIBRARIES = (("images", "pillow"), ("tensors", "pillow"), ("audio", "soundfile"), ("audio", "soxr"))


def provenance(plan: Plan) -> Build:
    # The job's settings name a tokenizer by its commit.
    manifest, origin = replace(plan.manifest, normalize=plan.context.normalize), public_address(plan.listing.origin)
    key = key_of(plan)
    labels = {str(name) for feature in plan.listing.features.values() for name in feature.get("names", ())}
    labels.update(manifest.source.label_names or ())

    def is_secret(text: str) -> bool:
        return key is not None and (manifest.archive.hides_names or not labels.isdisjoint(_words(text)))

    settings: dict[str, dict[str, Any]] = {name: {} for name in _SECTIONS}
    private, secret = [], {}
    for name in _SECTIONS:
        for field in msgspec.structs.fields(section := getattr(manifest, name)):
            value, path = getattr(section, field.name), f"{name}.{field.encode_name}"
            # The fingerprint stands for the key, and the commit for the revision.
            if path in ("archive.key", "source.revision"):
                continue
            texts = [] if name == "archive" else list(_users_text(value, field))
            if path == "source.kind" and value in KINDS:
                texts = []
            recorded = msgspec.json.decode(msgspec.json.encode(value))
            if any(_is_private(text, path) for text in texts):
                private.append(path)
            elif any(map(is_secret, texts)):
                secret[path] = recorded
            else:
                settings[name][field.encode_name] = recorded
    transform = manifest.transform
    if transform and is_secret(transform):
        secret["transform"], transform = transform, None
    return Build(
        manifest=manifest.name,
        source=next((name for name in _names_of(origin) if not is_secret(name) and not _is_private(name)), None),
        source_id=_digest(key, _stem(origin), manifest.source.config),
        commit=plan.listing.commit,
        source_version=source_version(plan),
        recipe=recipe_of(plan),
        limit=plan.limit,
        settings=settings,
        withheld=[*private, *secret],
        sealed_settings=sealed(msgspec.json.encode(secret), key, _SETTINGS) if secret else UNSET,
        libraries=library_versions(),
        transform=transform or UNSET,
        conversion=conversion_of(plan),
        cut_by_name=plan.may_cut_by_name or UNSET,
        label_names=recorded_labels(plan.label_names, key),
        reading=_recorded_reading(plan.listing.reading, key),
    )


def _recorded_reading(reading: bytes, key: Key | None) -> str | UnsetType:
    if not reading:
        return UNSET
    return sealed(reading, key, _READING) if key else reading.decode()


def reading_of(build: Build, key: Key | None) -> bytes:
    """`key` is the archive's own."""
    if not build.reading:
        return b""
    return unsealed(build.reading, key, _READING) if key else build.reading.encode()


def revealed(build: Build, key: Key | None) -> Build:
    """The record as the holder of the archive's key may see it, with only what is private still withheld."""
    if not build.sealed_settings:
        return build
    secret = msgspec.json.decode(unsealed(build.sealed_settings, key, _SETTINGS))
    withheld = [path for path in build.withheld if path not in secret]
    transform = secret.pop("transform", build.transform)
    settings = {section: dict(values) for section, values in build.settings.items()}
    for path, value in secret.items():
        section, _, name = path.partition(".")
        settings.setdefault(section, {})[name] = value
    return replace(build, settings=settings, withheld=withheld, transform=transform, sealed_settings=UNSET)


def conversion_of(plan: Plan) -> str:
    """Equal for two builds that store a sample of the source with the same content. Empty if they do not change it."""
    context = plan.context
    if not context.converts:
        return ""
    settings = msgspec.to_builtins(replace(context.normalize, check="none"))
    versions = library_versions()
    libraries = [versions.get(name) for section, name in _CONVERTING_LIBRARIES if settings[section]]
    return signature_of(settings, libraries, context.transform.version if context.transform else None)


def recorded_conversion(build: Build) -> str | None:
    """As `conversion_of`. It is None where the record says only that samples were converted."""
    if build.conversion is not UNSET:
        return build.conversion
    has_transform = build.transform or "transform" in build.withheld
    sections = (section for section in NormalizeSettings.__struct_fields__ if section != "check")
    return None if has_transform or any(normalizes(build, section) for section in sections) else ""


def normalizes(build: Build, section: str) -> bool:
    return bool(build.settings.get("normalize", {}).get(section)) or f"normalize.{section}" in build.withheld


def source_version(plan: Plan) -> str:
    return _digest(key_of(plan), [(shard.name, shard.split, shard.version) for shard in plan.listing.shards])


def recipe_of(plan: Plan) -> str:
    return _digest(key_of(plan), plan.recipe)


def made_alike(plain: Build | None, encrypted: Build | None, key: Key | None) -> bool:
    """Whether two builds read the same source files with the same settings, as far as their records show."""
    if plain is None or encrypted is None or key is None:
        return False
    if _keyed(key, plain.source_version) != encrypted.source_version:
        return False
    encrypted = revealed(encrypted, key)
    settings = [
        (value, encrypted.settings.get(section, {}).get(name, value))
        for section, values in plain.settings.items()
        for name, value in values.items()
        if section != "archive" or name == "drop_duplicates"
    ]
    settings += [(plain.limit, encrypted.limit), (plain.transform, encrypted.transform or plain.transform)]
    return all(one == other for one, other in settings)


def at_commit(manifest: Manifest, commit: str | None) -> Manifest:
    if commit is None:
        return manifest
    # An address may name a revision of its own.
    source = manifest.source
    paths = [str(parse_hub_address(path)._replace(revision=None)) if is_hub(path) else path for path in source.paths]
    path = paths[0] if isinstance(source.path, str) and paths else paths
    return replace(manifest, source=replace(source, path=path, revision=commit))


def key_of(plan: Plan) -> Key | None:
    return plan.context.crypto().key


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
    # Whatever was rejected then is rejected now.
    rest = {"name": build.manifest, "max_rejected": "100%", "run": own.get("run", {})}
    rest["transform"] = own.get("transform") if "transform" in build.withheld else build.transform or None
    manifest = parse_manifest(rest | document | {"python_path": own.get("python_path")}, where)
    if manifest.code and (local is None or manifest.code != local.code):
        raise PublishError(
            f"{where} was built with code of its publisher's ({', '.join(manifest.code.values())}), and a catalogue "
            f"never chooses what code runs. If you trust it, name the same in your own manifest {build.manifest}."
        )
    return at_commit(manifest, build.commit)


def _names_of(origin: str) -> Iterator[str]:
    """The fullest first."""
    yield origin
    if repo := re.match(r"hf://(datasets/)?[\w.-]+/[\w.-]+", origin):
        yield repo[0]


def _stem(origin: str) -> str:
    """A pattern that takes in more shards, or a longer list of them, names the same source."""
    return re.split(r"[{*?\[]|, ", origin, maxsplit=1)[0].rstrip("/")


def _digest(key: Key | None, *inputs: Any) -> str:
    """Keyed for an encrypted archive, so that nobody can test a guess at its names."""
    return _keyed(key, signature_of(*inputs))


def _keyed(key: Key | None, signature: str) -> str:
    return blake3(signature.encode(), key=key.derive("catalogue")).hexdigest(16) if key else signature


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
    """A local path, a URL with a password or a query, or what a user's own source is told, which may be either."""
    if setting == "source.options":
        return True
    if is_remote(text):
        return text != public_address(text)
    if setting == "source.path":
        return bool(text)
    return bool(re.match(r"(~|\.\.?)?/.|file:", text)) or ("/" in text.strip("/") and os.path.exists(text))


def _words(text: str) -> set[str]:
    """The names in a path, a pattern or a list of them."""
    parts = [part.strip() for part in re.split(r"[/{},*()]", text)]
    return {text, *parts, *(part.partition(".")[0] for part in parts)}
