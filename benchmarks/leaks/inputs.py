"""This module makes what is searched: originals, a copy of each, distractors, and images that only look alike."""

import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from benchmarks.leaks.edits import IMAGE_EDITS, TEXT_EDITS, encoded, shortest


def jpegs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))


def split_by_class(photos: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the photos that thresholds are chosen on, and those that are scored: every second class."""
    scored_classes = sorted({path.parent.name for path in photos})[1::2]
    tuning = [path for path in photos if path.parent.name not in scored_classes]
    scored = [path for path in photos if path.parent.name in scored_classes]
    return tuning, scored


def image_copies(photos: list[Path], folder: Path) -> tuple[list[str], list[Path]]:
    """Write an edited copy of each photo into `folder`, and return the copies' kinds and paths.

    A photo gets only one copy, so that no copy can bridge the gap between the original and another copy.
    """
    folder.mkdir(parents=True, exist_ok=True)
    kinds = [kind for kind, _ in zip(cycle(IMAGE_EDITS), photos)]
    copies = [
        folder / f"{photo.parent.name}-{photo.stem}-{kind}.jpg" for photo, kind in zip(photos, kinds, strict=True)
    ]
    for photo, kind, copy in zip(photos, kinds, copies, strict=True):
        if not copy.exists():
            with Image.open(photo) as image:
                upright = ImageOps.exif_transpose(image).convert("RGB")
                copy.write_bytes(IMAGE_EDITS[kind](upright, random.Random(copy.name)))
    return kinds, copies


def paragraphs(path: Path) -> list[str]:
    """Return the distinct lines of a file that have at least 50 words."""
    lines = dict.fromkeys(line.strip() for line in path.read_text(encoding="utf-8").splitlines())
    return [line for line in lines if sum(map(str.isalnum, line.split())) >= 50]


def text_copies(texts: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the originals, the kind of each one's copy, and the copies."""
    draw = random.Random(0)
    kinds = [kind for kind, _ in zip(cycle(TEXT_EDITS), texts)]
    originals = []
    copies = []
    for text, kind in zip(texts, kinds, strict=True):
        original = shortest(text) if "of 50" in kind else text
        originals.append(original)
        copies.append(TEXT_EDITS[kind](original, draw))
    return originals, kinds, copies


def babble(texts: list[str], count: int) -> Iterator[str]:
    """Yield texts of 60 to 200 words from a chain of word pairs. They share phrases, as texts on one subject do."""
    draw = random.Random(0)
    following = defaultdict(list)
    words = " ".join(texts).split()
    for word, after in pairwise([*words, words[0]]):
        following[word].append(after)
    for _ in range(count):
        word = draw.choice(words)
        chain = []
        for _ in range(draw.randint(60, 200)):
            word = draw.choice(following[word])
            chain.append(word)
        yield " ".join(chain)


def digits(path: Path) -> list[bytes]:
    """Return a PNG file for each row of a CSV file whose rows start with 784 pixels."""
    rows = np.loadtxt(path, np.uint8, delimiter=",", usecols=range(784))
    return [encoded(Image.fromarray(row.reshape(28, 28)), "PNG") for row in rows]


def form(seed: int) -> bytes:
    """Return a JPEG of a printed form that is the same for every seed, filled in and scanned a little askew."""
    draw = random.Random(seed)
    page = Image.new("L", (425, 550), 250)
    pen = ImageDraw.Draw(page)
    pen.text((40, 20), "APPLICATION FOR A PERMIT", 0, font_size=22)
    for line in range(10):
        top = 74 + line * 44
        label = ("Name", "Street address", "Town", "Date of birth")[line % 4]
        pen.text((30, top + 6), label, 0, font_size=13)
        pen.rectangle((140, top, 395 - line % 3 * 50, top + 26), outline=0)
        answer = "".join(draw.choices("abcdefghij klmnop", k=draw.randint(4, 16)))
        pen.text((146 + draw.randrange(10), top + 4), answer, 40, font_size=15)
    shift = draw.randint(-3, 3), draw.randint(-3, 3)
    return encoded(page.rotate(draw.uniform(-0.5, 0.5), Image.Resampling.BILINEAR, translate=shift, fillcolor=250))
