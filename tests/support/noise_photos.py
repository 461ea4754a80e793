"""Small distinct photos in split and class folders, for tests that need an archive and not real pictures."""

import random

from PIL import Image

import nra_writer


def pack_noise(folder, name, *, train=103, validation=20, seed=0, **options):
    """Packs `folder/site/name`, and returns each photo's bytes by key."""
    rng, photos = random.Random(seed), {}
    for split, count in (("train", train), ("validation", validation)):
        for number in range(count):
            key = f"{split}/{('cat', 'dog', 'eel')[number % 3]}/{number:03}"
            path = folder / f"photos-{seed}" / f"{key}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.frombytes("RGB", (24, 16), rng.randbytes(24 * 16 * 3)).save(path)
            photos[key] = path.read_bytes()
    nra_writer.pack([folder / f"photos-{seed}"], folder / "site" / name, **options)
    return photos
