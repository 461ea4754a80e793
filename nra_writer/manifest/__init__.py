"""The YAML files that say what to build."""

from pathlib import Path

from nra_writer.manifest.schema import Manifest

__all__ = ["Manifest", "load_manifest"]


def load_manifest(name_or_path: str | Path) -> Manifest:
    # `pack` has a Manifest and no YAML, and should not wait for the parser.
    from nra_writer.manifest.load import find, read_manifest

    return read_manifest(find(name_or_path))
