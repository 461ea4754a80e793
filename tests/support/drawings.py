"""Small detection datasets in each format. Every photo is black but for one white box, which its annotation marks."""

import json

import numpy as np
import pytest
from PIL import Image

import nra_writer
from tests.support.sources import build, encoded, write

SIZE = (400, 200)
BOX = (240, 80, 320, 160)
FORMATS = ("coco", "voc", "yolo", "labelme")
TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


def mask_of(box=BOX, size=SIZE):
    pixels = np.zeros(size[::-1], np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 1
    return pixels


def photo(orientation=1, box=BOX, size=SIZE):
    exif = Image.Exif()
    exif[274] = orientation
    return encoded(Image.fromarray(mask_of(box, size) * 255).convert("RGB"), "JPEG", exif=exif, quality=95)


def upright(pixels, orientation):
    """The array as Pillow turns it."""
    return pixels if orientation == 1 else np.asarray(Image.fromarray(pixels).transpose(TURNS[orientation]))


def box_in(pixels):
    """The box round the bright pixels of a photo, or the marked ones of a mask, give or take a pixel."""
    array = np.asarray(pixels.convert("L") if hasattr(pixels, "convert") else pixels)
    rows, columns = np.nonzero(array > (int(array.max()) + int(array.min())) / 2)
    return pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.01)


def outline(box):
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def coco(images, rows, categories=("kite",), first_id=1):
    """`images` are pairs of a file's name and its stated size."""
    return json.dumps(
        {
            "images": [
                {"id": number, "file_name": name, "width": size[0], "height": size[1]}
                for number, (name, size) in enumerate(images, 1)
            ],
            "annotations": [{"id": number, "image_id": 1, "category_id": 1} | row for number, row in enumerate(rows)],
            "categories": [{"id": number, "name": name} for number, name in enumerate(categories, first_id)],
        }
    )


def voc(objects, size=SIZE):
    corners = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    elements = "".join(f"<object><name>{name}</name>{corners.format(*box)}</object>" for name, box in objects)
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{elements}</annotation>"


def labelme(shapes, size=SIZE):
    return json.dumps({"version": "5", "shapes": shapes, "imageWidth": size[0], "imageHeight": size[1]})


def dataset(folder, format, name="kite", orientation=1, box=BOX, size=SIZE, masks=False):
    """The photo `a` has one object, which is drawn at `box` on a picture of `size`. The photo `b` has none."""
    left, top, right, bottom = box
    files = {"images/a.jpg": photo(orientation), "images/b.jpg": photo(box=(0, 0, 0, 0))}
    if format == "coco":
        row = {"bbox": [left, top, right - left, bottom - top], "segmentation": [outline(box)] if masks else []}
        files["annotations.json"] = coco([("a.jpg", size), ("b.jpg", SIZE)], [row], [name])
    elif format == "voc":
        files = {path.replace("images", "JPEGImages"): content for path, content in files.items()}
        files |= {"Annotations/a.xml": voc([(name, box)], size), "Annotations/b.xml": voc([])}
    elif format == "yolo":
        numbers = outline(box) if masks else [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        shares = " ".join(str(number / size[axis % 2]) for axis, number in enumerate(numbers))
        files |= {"labels/a.txt": f"0 {shares}\n", "labels/b.txt": "", "data.yaml": f"names: [{name}]"}
    else:
        points = np.reshape(outline(box) if masks else box, (-1, 2)).tolist()
        shape = {"label": name, "points": points, "shape_type": "polygon" if masks else "rectangle"}
        files |= {"images/a.json": labelme([shape], size), "images/b.json": labelme([])}
    return write(folder, files)


def decoded(source, images=None, **settings):
    """The archive of this source, opened with `decode=True`, and its summary."""
    output = source.with_suffix(".nra")
    _, summary = build(output, source, {"normalize": {"images": images}}, **settings)
    return nra_writer.open(output, decode=True), summary


def names_in(data, sample):
    return [data.features["objects"]["names"][label] for label in sample["objects"]["labels"].tolist()]
