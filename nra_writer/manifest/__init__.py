"""The YAML files that say what to build."""

from pathlib import Path

from nra_writer.manifest.schema import Manifest

__all__ = ["Manifest", "load_manifest"]


def load_manifest(name_or_path: str | Path) -> Manifest:
    """Find a manifest by its name or its path, and return it checked and merged with any that it extends."""
    # The YAML parser is imported late, because `pack` makes its Manifest without YAML and should not wait for it.
    from nra_writer.manifest.load import find, read_manifest

    return read_manifest(find(name_or_path))
