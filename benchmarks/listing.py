"""This benchmark times the survey of a million files beside their listing, and takes the memory of a large COCO join.

python -m benchmarks.listing FOLDER
"""

import json
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

from nra_reader.threads import tune_interpreter
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources import list_source
from nra_writer.sources.detection.propose import propose_for
from nra_writer.sources.discovery.locate import locate

_FILES = 1_000_000
_IMAGES = 100_000
# These two figures match COCO's training set.
_BOXES_AN_IMAGE = 7
_POINTS_A_POLYGON = 27


def make_classes(folder: Path, classes: int) -> None:
    """Make a million empty JPEG files, shared evenly between `classes` class folders."""
    for number in range(classes):
        class_folder = folder / "train" / f"n{number:06}"
        class_folder.mkdir(parents=True)
        for file in range(_FILES // classes):
            (class_folder / f"n{number:06}_{file}.jpg").touch()


def make_coco(folder: Path) -> None:
    """Make a COCO dataset of empty images with random annotations."""
    (folder / "train2017").mkdir(parents=True)
    generator = random.Random(0)
    images = [{"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480} for n in range(_IMAGES)]
    for image in images:
        (folder / "train2017" / str(image["file_name"])).touch()
    with (folder / "instances_train2017.json").open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "categories": [{{"id": 1, "name": "cat"}}], "annotations": [')
        for number in range(_IMAGES * _BOXES_AN_IMAGE):
            points = [round(generator.uniform(0, 480), 2) for _ in range(2 * _POINTS_A_POLYGON)]
            box = {"id": number, "image_id": generator.randrange(_IMAGES), "category_id": 1, "bbox": points[:4]}
            if number:
                file.write(",")
            file.write(json.dumps(box | {"segmentation": [points], "iscrowd": 0}))
        file.write("]}")


def time_survey(folder: str) -> str:
    """Return a line with the time that listing `folder` takes, and the time of the survey after it."""
    settings = SourceSettings(path=folder)
    started = time.monotonic()
    found = locate(settings, None, ())
    listed = time.monotonic()
    propose_for(found, settings, None)
    survey = time.monotonic() - listed
    listing = listed - started
    return f"listing {listing:.1f} s, survey {survey:.1f} s ({survey / listing:.0%})"


def measure_join(folder: str) -> str:
    """Return a line with the time and the peak memory of joining the annotations in `folder` to their images."""
    started = time.monotonic()
    list_source(SourceSettings(path=folder))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{time.monotonic() - started:.0f} s, with a peak of {peak / 1e9:.2f} GB"


def main(root: Path) -> None:
    """Run each measurement in a process of its own. The sources are made under `root` once, and kept."""
    for name, classes in (("1000-classes", 1000), ("100000-classes", 100_000), ("coco", 0)):
        folder = root / name
        if not folder.exists():
            if classes:
                make_classes(folder, classes)
            else:
                make_coco(folder)
        measurement = "survey" if classes else "join"
        command = [sys.executable, "-m", "benchmarks.listing", str(folder), measurement]
        print(name, subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip())


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        tune_interpreter()
        measurements = {"survey": time_survey, "join": measure_join}
        print(measurements[sys.argv[2]](sys.argv[1]))
