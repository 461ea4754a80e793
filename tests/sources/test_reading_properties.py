"""What holds for every layout. Datasets are generated from seeded patterns, so each one's right reading is known."""

import random
from dataclasses import dataclass, replace

import pytest

from nra_writer import SourceError
from tests.support.layouts import table_of
from tests.support.sources import read, write

SEEDS = range(120)
SPLITS = {"train": "train", "val": "validation", "test": "test", "Training": "train", "dev": "validation"}
CLASSES = ["cat", "Sea Lion", "n0144", "007", "crème", "bullet_train", "red-fox", "[x]", "pos", "zebra", "a,b", "猫"]
WORDS = ["kite", "pear", "shed", "yarn", "moss", "lamp", "dune", "fern", "gull", "harp", "iris", "jade"]
STRAYS = [
    *("README.md", "readme.txt", "LICENSE", "logo.png", "teaser.jpg", "assets/banner.png", "docs/figure.png"),
    *("train.py", "scripts/clean.sh", "explore.ipynb", "docs/index.md", "requirements.txt", "CITATION.cff"),
    *(".dvc/config", ".ipynb_checkpoints/1.jpg", ".github/workflows/ci.yml"),
]


@dataclass(frozen=True)
class Dataset:
    # The pattern of each file of a sample, with that of its own file first.
    patterns: list[str]
    splits: list[str]
    classes: list[str]
    ids: str
    count: int

    def samples(self):
        """Give each sample's files, split and class."""
        serial = 0
        for split in self.splits or [None]:
            for label in self.classes or [None]:
                for number in range(self.count):
                    serial += 1
                    word = "".join(random.Random(serial).choices("abcdefghijklmnopqrstuvwxyz", k=7))
                    name = self.ids.format(number=number, serial=serial, word=word)
                    files = [pattern.format(split=split, label=label, id=name) for pattern in self.patterns]
                    yield files, SPLITS.get(split), label

    def written(self, folder, strays=()):
        return write(
            folder, {name: name for files, *_ in self.samples() for name in files} | dict.fromkeys(strays, "x")
        )

    def is_read_as(self, table):
        """Tell whether each sample has its key, files, split and class, whatever its fields are called."""
        expected = {files[0].rpartition(".")[0]: (set(files), split, label) for files, split, label in self.samples()}
        names = {name for files, *_ in expected.values() for name in files}
        found = {
            key: ({value for value in fields.values() if value in names}, split, fields.get("label"))
            for key, (split, fields) in table.items()
        }
        return found == expected


def dataset_of(seed):
    choose = random.Random(seed).choice
    splits = choose([[], ["train", "test"], ["train", "val", "test"], ["Training", "dev"]])
    classes = random.Random(seed).sample(CLASSES, choose([0, 2, 3, 10]))
    extension = choose(["jpg", "jpg", "png", "wav", "txt"])
    levels = choose([["{split}", "{label}"], ["{split}", "{label}"], ["{label}", "{split}"]])
    levels = [level for level in levels if (splits if level == "{split}" else classes)]
    top, inner = choose(["", "", "data/", "my set/v2/"]), "".join(f"{level}/" for level in levels)
    ids = choose(["{number}", "{serial:05}", "img_{serial}", "{word}"])
    shape = choose(["plain", "sidecar", "trees", "inner trees", "suffix", "folders", "in names", "two sizes"])
    own = f"{{id}}.{extension}"
    if extension == "txt" or (extension == "wav" and shape in ("suffix", "two sizes")):
        shape = "plain"
    kept, other = ("wavs", "transcripts/{}{{id}}.txt") if extension == "wav" else ("images", "masks/{}{{id}}_m.png")
    patterns = {
        "plain": [inner + own],
        "sidecar": [inner + own, inner + "{id}.json"],
        "trees": [f"{kept}/{inner}{own}", other.format(inner)],
        "inner trees": [f"{inner}{kept}/{own}", inner + other.format("")],
        "suffix": [inner + own, inner + "{id}_seg.png"],
        "folders": [f"{inner}{{id}}/take.{extension}", inner + "{id}/facts.json"],
        "in names": [inner.replace("{label}/", "") + ("{label}." if classes else "") + own],
        "two sizes": [f"HR/{inner}{own}", f"LR/{inner}{{id}}x4.png"],
    }[shape]
    return Dataset([top + pattern for pattern in patterns], splits, classes, ids, choose([3, 5]))


def outcome(folder):
    """Return whether the source is read with no flags, and the table of that reading or of each offered one."""
    try:
        return True, [table_of(read(folder))]
    except SourceError as refusal:
        return False, [table_of(read(**reading)) for reading in refusal.readings]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_dataset_is_read_rightly_or_its_right_reading_is_offered(tmp_path, seed):
    dataset = dataset_of(seed)
    _, tables = outcome(dataset.written(tmp_path))
    assert any(map(dataset.is_read_as, tables)), dataset


def test_most_datasets_need_no_choice(tmp_path):
    assert sum(outcome(dataset_of(seed).written(tmp_path / str(seed)))[0] for seed in range(60)) >= 45


@pytest.mark.parametrize("seed", SEEDS)
def test_strays_change_no_key_label_or_split(tmp_path, seed):
    dataset, strays = dataset_of(seed), random.Random(seed).sample(STRAYS, 1 + seed % 5)
    is_read, tables = outcome(dataset.written(tmp_path, strays))
    assert any(map(dataset.is_read_as, tables)), (dataset, strays)
    assert is_read == outcome(dataset.written(tmp_path.with_name(f"{tmp_path.name}-clean")))[0]


@pytest.mark.parametrize("seed", SEEDS[:60])
def test_doubling_the_files_or_renaming_the_classes_changes_no_reading(tmp_path, seed):
    dataset = dataset_of(seed)
    is_read = outcome(dataset.written(tmp_path / "first"))[0]
    renamed = [f"{WORDS[number]}fish" for number in range(len(dataset.classes))]
    for name, other in (
        ("doubled", replace(dataset, count=2 * dataset.count)),
        ("renamed", replace(dataset, classes=renamed)),
    ):
        found, tables = outcome(other.written(tmp_path / name))
        assert (found, any(map(other.is_read_as, tables))) == (is_read, True), other
