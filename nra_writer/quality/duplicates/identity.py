"""Which of a sample's files decide that it repeats another."""

from blake3 import blake3

from nra_reader.format.described import DescribedFile
from nra_writer.sample import MEDIA_KINDS

# These constants are not in fingerprint.py, so that a build that takes no fingerprint never loads NumPy.
FINGERPRINT_VERSION = 1
FINGERPRINT_SIZE = 138


def identifying_files(files: list[DescribedFile]) -> list[DescribedFile]:
    """Return those of a sample's files that decide whether it is a duplicate.

    Empty files are left out, and so are text and JSON beside a photo or a clip, since they only describe it.
    """
    if len(files) == 1 and files[0].size:
        return files
    files = [file for file in files if file.size]
    if len(files) > 1 and any(file.kind in MEDIA_KINDS for file in files):
        return [file for file in files if file.kind not in ("text", "json")]
    return files


def content_digest(identifying: list[DescribedFile]) -> bytes:
    """Return one digest of a sample's identifying files, which is equal for exact duplicates.

    Field names only set the files' order, so `a.jpg` can repeat `b.jpeg`.
    """
    if len(identifying) == 1:
        return identifying[0].own_digest
    by_field = sorted(identifying, key=lambda file: file.field)
    return blake3(b"".join(file.own_digest for file in by_field)).digest(16)


def main_image(identifying: list[DescribedFile]) -> DescribedFile | None:
    """Return the image that stands for a sample: its largest media file, or None if that is no image.

    Taking the largest passes over a mask, a thumbnail or a clip's cover.
    """
    largest = None
    for file in identifying:
        if file.kind in MEDIA_KINDS and (largest is None or file.size > largest.size):
            largest = file
    return largest if largest and largest.kind == "image" else None


def fingerprint_of(image: DescribedFile) -> bytes | None:
    """Return the image's stored fingerprint, or None if it has none of the version that this code compares."""
    stored = image.facts.get("fingerprint") if image.facts else None
    if isinstance(stored, bytes) and len(stored) == FINGERPRINT_SIZE and stored[0] == FINGERPRINT_VERSION:
        return stored
    return None
