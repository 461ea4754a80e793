"""Draws an archive of shapes, and takes the README's picture of its page: python -m tests.docs.view_picture"""

import io
import random
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

import nra_writer
from nra_writer.viewer.server import Viewer
from tests.support.docs import PROJECT

PICTURE = PROJECT / "docs/images/view.png"
SIDES = {"circle": 60, "square": 4, "triangle": 3, "hexagon": 6}
NAMES = list(SIDES)
# The sample that has a wrong label, and the one that has no shape.
MISLABELLED, EMPTY = 2, 9


def samples():
    chance = random.Random(4)
    for number in range(240):
        label, radius = chance.randrange(len(NAMES)), chance.randint(40, 70)
        x, y = chance.randint(radius + 8, 280 - radius), chance.randint(radius + 20, 208 - radius)
        hue = chance.randrange(360)
        image = Image.new("RGB", (288, 216), f"hsl({hue}, 40%, 88%)")
        if number != EMPTY:
            ImageDraw.Draw(image).regular_polygon((x, y, radius), SIDES[NAMES[label]], fill=f"hsl({hue}, 55%, 42%)")
        objects = {"boxes": [[x - radius - 4, y - radius - 16, x + radius + 4, y + radius + 4]], "labels": [label]}
        split = "validation" if number >= 200 else "train"
        stated = (label + 1) % len(NAMES) if number == MISLABELLED else label
        yield {
            "__key__": f"{split}/{number:04}",
            "__split__": split,
            "image": image,
            "label": stated,
            "objects": objects,
        }


def main():
    with TemporaryDirectory() as folder, sync_playwright() as driver:
        path = Path(folder, "shapes.nra")
        nra_writer.write(samples(), path, encrypt=False, label_names=NAMES, class_names={"objects": NAMES})
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])
        page = browser.new_page(viewport={"width": 1200, "height": 700})
        with nra_writer.open(path) as archive, Viewer(archive, path.name) as viewer:
            page.goto(viewer.url)
            cards = page.locator("#samples .sample")
            cards.nth(EMPTY).press("x")
            cards.nth(MISLABELLED).press("l")
            page.keyboard.type(NAMES[archive[MISLABELLED]["label"] - 1] + "\n")
            expect(page.locator("#samples .new-label")).to_be_visible(timeout=60_000)
            page.keyboard.press("Escape")
            page.wait_for_load_state("networkidle")
            Image.open(io.BytesIO(page.screenshot())).convert("RGB").quantize(256).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
