"""Random edits, kills, compactions and purges of a published archive agree with a list of dicts."""

import random
from contextlib import suppress

import numpy as np
import pytest

import nra_writer
from nra_writer import Column, compact, edit, publish
from nra_writer.pipeline.edits import stack
from nra_writer.publish import edited_archives
from tests.support.edits import comparable, read, vector_of
from tests.support.made_data import picture

CLASSES = ["cat", "dog", "fox"]
FUNCTIONS = {
    "length": lambda text: len(text),
    "vector": lambda text: vector_of(text.encode()),
    "shout": lambda text: text.upper()[:5],
}
# Each is a place in an edit, and whether the kill comes after the call there or before it.
KILLS = [(module, name, after) for module, name in [(stack, "send_layer"), (edited_archives, "commit_archives")]
         for after in (False, True)]  # fmt: skip


class Killed(BaseException):
    pass


def column(name, version):
    def compute(batch):
        return [None if version < 0 else FUNCTIONS[name](sample["text"] * version) for sample in batch]

    return Column(compute, fields=["text"], workers=1)


class Model:
    """The archive as a list of dicts, and the edits that change both."""

    def __init__(self, seed, has_photos):
        self.random = random.Random(seed)
        self.has_photos = has_photos
        self.made = 0
        self.versions = {}
        self.dropped_keys = []
        self.samples = [self.new_sample(split) for split in ["test"] * 4 + ["train"] * 8]

    def text(self):
        return self.random.randbytes(self.random.randrange(20, 40)).hex()

    def new_sample(self, split):
        self.made += 1
        key = self.dropped_keys.pop() if self.dropped_keys and self.random.random() < 0.3 else f"k{self.made}"
        sample = {"__key__": key, "__split__": split, "text": self.text(), "label": self.random.randrange(3)}
        if self.random.random() < 0.5:
            sample["n"] = self.made
        return sample | ({"image": picture(self.made, (16, 16))} if self.has_photos else {})

    def some(self, most):
        return self.random.sample(self.samples, self.random.randint(0, min(most, len(self.samples) - 4)))

    def random_edit(self):
        """Change the list, and return the arguments of the edit that does the same."""
        update = {}
        for sample in self.some(3):
            choices = {"text": self.text(), "label": self.random.randrange(3), "n": self.random.choice([None, 5])}
            if self.has_photos:
                choices["image"] = picture(self.text(), (16, 16))
            values = update[sample["__key__"]] = dict(
                self.random.sample(list(choices.items()), self.random.randint(1, 2))
            )
            sample.update(values | dict.fromkeys(self.versions if "text" in values else ()))
        drop = [sample["__key__"] for sample in self.some(2)]
        self.samples = [sample for sample in self.samples if sample["__key__"] not in drop]
        self.dropped_keys += drop
        split = self.random.choice(["train", "test"])
        appended = [self.new_sample(split) for _ in range(self.random.choice([0, 0, 3]))]
        self.samples += map(dict, appended)
        columns = {}
        for name in self.random.sample(list(FUNCTIONS), self.random.choice([0, 0, 1, 2])):
            version = self.versions[name] = self.random.choice([1, 1, 2])
            columns[name] = column(name, version)
            for sample in self.samples:
                sample[name] = FUNCTIONS[name](sample["text"] * version)
        return {"update": update, "drop": drop, "append": appended or None, "columns": columns}

    def assert_same(self, address):
        with nra_writer.open(address) as archive:
            splits = archive.column("__split__")
            found = [sample | {"__split__": split} for sample, split in zip(read(address), splits, strict=True)]
            assert found == [comparable(sample) for sample in self.samples]
            keys = [sample["__key__"] for sample in self.samples]
            assert archive.index.find_keys([*keys, *self.dropped_keys]) == [
                *range(len(keys)),
                *[None] * len(self.dropped_keys),
            ]
            for name in archive.features:
                values = [sample.get(name) for sample in self.samples]
                assert archive.info.missing.get(name, 0) == sum(value is None for value in values), name
                alone = [sample[name] for sample in nra_writer.open(address, fields=name)]
                assert all(map(np.array_equal, alone, values)), name


def finishes(address, arguments, kill, monkeypatch):
    """Start an edit, and return whether it ended before it came to the place of the kill."""
    with monkeypatch.context() as patch, suppress(Killed):
        if kill:
            module, name, is_after = kill
            real = getattr(module, name)

            def die(*arguments):
                if is_after:
                    real(*arguments)
                raise Killed

            patch.setattr(module, name, die)
        edit(address, **arguments)
        return True
    return False


@pytest.mark.parametrize("seed", range(4))
def test_an_archive_is_a_list_of_dicts(seed, request, project, in_folder, tmp_path, monkeypatch):
    is_grouped = seed % 2
    model = Model(seed, has_photos=not is_grouped)
    options = {"rows": "grouped" if is_grouped else "files", "volume_size": "8GB" if seed < 2 else 1000}
    nra_writer.write(
        [model.samples[0] | {"n": 0}, *model.samples[1:]], tmp_path / "set.nra", label_names=CLASSES, **options
    )
    model.samples[0]["n"] = 0
    address = publish.publish_packed(tmp_path / "set.nra", in_folder.target).address
    for _ in range(200 if request.config.getoption("--long") else 14):
        action = model.random.choices(["edit", "kill", "compact", "purge"], [5, 3, 1, 2])[0]
        if action == "compact":
            compact(address)
        elif action == "purge":
            keys = [sample["__key__"] for sample in model.some(2)]
            if keys:
                publish.purge_samples(
                    "set", keys, in_folder.target, project.work / "purge", dry_run=False, in_doubt="erase"
                )
                model.samples = [sample for sample in model.samples if sample["__key__"] not in keys]
        else:
            before = read(address)
            arguments = model.random_edit()
            kill = model.random.choice(KILLS) if action == "kill" else None
            if not finishes(address, arguments, kill, monkeypatch):
                assert read(address) == before or kill[1:] == ("commit_archives", True)
                edit(address, **arguments)
        model.assert_same(address)
    found = publish.audit(in_folder.target, "full")
    assert (found.problems, found.unchecked) == ([], [])
