"""Many distinct photos from a few real ones.

Each is a real photo cropped by a few pixels and encoded again, since copies would flatter deduplication.
"""

import argparse
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

# This JPEG quality gives about 40 KB a photo from Food-101's.
QUALITY = 79
# Each side of a copy loses fewer than this many pixels.
_MARGINS = 8


def photo_corpus(real: Path, count: int, cache: Path) -> Path:
    """Return a folder under `cache` with `count` photos in class folders. It reuses other corpora's photos."""
    folder = cache / f"photos-{count}"
    if folder.is_dir():
        return folder
    originals = sorted(path for path in real.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if count > len(originals) * _MARGINS**4:
        raise SystemExit(f"{real} holds {len(originals)} JPEG files, which is too few to make {count:,} photos from.")
    finished = [path for path in cache.glob("photos-*") if path.name.removeprefix("photos-").isdigit()]
    partial = cache / f"photos-{count}.partial"
    shutil.rmtree(partial, ignore_errors=True)

    def multiply(number: int) -> None:
        """Write every copy of the original with this number."""
        original = originals[number]
        (partial / original.parent.name).mkdir(parents=True, exist_ok=True)
        image = None
        for copy, position in enumerate(range(number, count, len(originals))):
            name = Path(original.parent.name, f"{position:08d}.jpg")
            made = next((other / name for other in finished if (other / name).exists()), None)
            if made:
                os.link(made, partial / name)
                continue
            image = image or Image.open(original).convert("RGB")
            # The four margins are the digits of the copy's number, so no two copies have the same crop.
            left, top, right, bottom = (copy // _MARGINS**side % _MARGINS for side in range(4))
            cropped = image.crop((left, top, image.width - right, image.height - bottom))
            cropped.save(partial / name, quality=QUALITY)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(multiply, range(min(count, len(originals)))))
    return partial.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path, help="a folder of real JPEG photos, in class folders")
    parser.add_argument("cache", type=Path, help="where to keep the corpus")
    parser.add_argument("--photos", type=int, default=101_000)
    options = parser.parse_args()
    print(photo_corpus(options.real, options.photos, options.cache))


if __name__ == "__main__":
    main()
