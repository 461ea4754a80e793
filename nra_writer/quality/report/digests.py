"""Decides which samples must be hashed again before two archives can be compared.

An archive's digests depend on its encryption key, so equal files in two archives may have different digests.
"""

from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nra_reader.format.described import Described
from nra_writer.quality.duplicates import identity

if TYPE_CHECKING:
    from nra_reader.reading.archive import Archive

_ANY = b"any fingerprint"
_NONE = b"no fingerprint"


def comparable(one: "Archive", other: "Archive") -> bool:
    """Return whether equal files have equal digests in two archives.

    They do if both have our index, and both have the same encryption key or neither has one.
    """
    are_indexed = one.info.layout == other.info.layout == "indexed"
    return are_indexed and one.info.key_fingerprint == other.info.key_fingerprint


def may_repeat(archive: "Archive") -> Callable[[Described], bool]:
    """Return a test of whether a sample from elsewhere could hold the same bytes as some sample of `archive`.

    The test compares only file sizes and image fingerprints, so that just the samples that pass need to be read.
    """
    outline_hashes = array("q")
    for sample in archive.describe():
        sizes, fingerprint = _outline(sample)
        outline_hashes.extend((hash((sizes, fingerprint or _NONE)), hash((sizes, _ANY))))
    known = np.unique(outline_hashes)

    def test(sample: Described) -> bool:
        """Return whether a known sample has the same file sizes, and the same fingerprint if both have one."""
        sizes, fingerprint = _outline(sample)
        if not sizes or not len(known):
            return False
        fitting_fingerprints = (fingerprint, _NONE) if fingerprint else (_ANY,)
        wanted = [hash((sizes, fitting)) for fitting in fitting_fingerprints]
        return bool((known.take(known.searchsorted(wanted), mode="clip") == wanted).any())

    return test


def _outline(sample: Described) -> tuple[tuple[int, ...], bytes | None]:
    """Return the sorted sizes of a sample's identifying files, and its main image's fingerprint if it has one."""
    identifying = identity.identifying_files(sample.files)
    sizes = tuple(sorted(file.size for file in identifying))
    image = identity.main_image(identifying)
    fingerprint = identity.fingerprint_of(image) if image else None
    return sizes, fingerprint
