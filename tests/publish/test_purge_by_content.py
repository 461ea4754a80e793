"""Which samples a purge takes, in each version and in later builds."""

import json
import random
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nra_writer
from nra_reader.errors import SourceError, UsageError
from nra_writer import publish
from tests.promises.frozen import FIXTURES, picture
from tests.support.archives import write_files, write_tar
from tests.support.publishing import FolderPlace, texts

SECRET = "a made-up private address"
OTHERS = [f"an ordinary sentence, number {n}" for n in range(14)]


class Dataset:
    def __init__(self, project, place):
        self.project, self.place, self.keys = project, place, {}
        self.source = project.folder / "sources/set"

    def files(self, files):
        shutil.rmtree(self.source, ignore_errors=True)
        write_files(self.source, files)
        return self

    def rows(self, rows):
        rows = [{"text": row} if isinstance(row, str) else row for row in rows]
        return self.files({"rows.jsonl": "".join(json.dumps(row) + "\n" for row in rows).encode()})

    def manifest(self):
        return self.project.manifest("set", **self.keys, publish={"replace": True})

    def build(self):
        self.project.publish(self.manifest(), self.place)
        return self.samples()

    def release(self, tag):
        self.manifest()
        self.project.release(self.project.release_file("set"), tag, self.place)

    def samples(self, tag=None):
        with nra_writer.open(self.place.at("set.enc.nra", tag)) as archive:
            return list(archive)

    def column(self, name="text", tag=None):
        return [sample[name] for sample in self.samples(tag)]

    def key_of(self, value, tag=None):
        return next(sample["__key__"] for sample in self.samples(tag) if value in sample.values())

    def purge(self, *keys, **options):
        work = self.project.work / "purge"
        return publish.purge_samples("set", keys, self.place.target, work, dry_run=False, **options)

    def refuses(self, *keys, match, **options):
        before = self.place.all_bytes()
        with pytest.raises(UsageError, match=match):
            self.purge(*keys, **options)
        assert self.place.all_bytes() == before


@pytest.fixture
def data(project, in_folder):
    return Dataset(project, in_folder)


def photos(**more):
    return {f"{['cat', 'dog'][n % 2]}/{n}.bmp": picture(n) for n in range(12)} | more


@pytest.mark.parametrize("rows", ["files", "grouped"])
def test_a_row_is_erased_wherever_each_version_has_it(data, rows):
    data.keys = {"archive": {"rows": rows}}
    data.rows([*OTHERS[:5], SECRET, *OTHERS[5:]]).release("v1")
    data.rows([{"text": text, "n": n} for n, text in enumerate([*OTHERS, SECRET])]).build()
    data.purge(data.key_of(SECRET))
    assert [data.column(tag=tag) for tag in (None, "v1", "previous")] == [OTHERS] * 3
    data.rows([{"body": text, "lang": "en"} for text in [SECRET, *OTHERS]]).build()
    assert data.column("body") == OTHERS
    assert publish.audit(data.place.target).ok


def test_a_photo_stays_out_under_any_name_and_its_key_is_free_for_another(data):
    data.files(photos()).build()
    # Naming the workers makes even so small an archive be rewritten in another process.
    data.purge("cat/4", workers=1)
    data.files(photos(**{"cat/4.bmp": picture(50), "dog/moved.bmp": picture(4)})).build()
    assert (picture(4) in data.column("image"), data.key_of(picture(50))) == (False, "cat/4")


def test_a_photo_stays_out_of_renamed_shards_with_a_new_caption(data):
    def build(name, caption):
        shutil.rmtree(data.source, ignore_errors=True)
        members = {f"{n}.{end}": one for n in range(12) for end, one in (("bmp", picture(n)), ("txt", caption))}
        write_tar(data.source / name, members)
        return data.build()

    build("a-000.tar", b"old")
    data.purge(data.key_of(picture(4)))
    assert [sample["bmp"] for sample in build("b-000.tar", b"new")] == [picture(n) for n in range(12) if n != 4]


def test_a_dropped_duplicate_does_not_take_a_purged_samples_place(data):
    data.keys = {"archive": {"drop_duplicates": "samples"}}
    data.files(photos(**{"cat/copy.bmp": picture(4)})).build()
    data.purge(data.key_of(picture(4)))
    data.files(photos(**{"cat/copy.bmp": picture(4), "cat/new.bmp": picture(50)})).build()
    assert picture(4) not in data.column("image")


def test_a_row_of_short_values_is_known_by_all_of_them(data):
    people = [{"name": f"p{n}", "age": 30 + n % 3, "town": "AB"[n % 2]} for n in range(12)]
    rest = [person["name"] for person in people if person["name"] != "p4"]
    data.rows([{"name": person["name"], "age": person["age"]} for person in people]).release("v1")
    data.rows(people[::-1]).build()
    data.purge(data.key_of("p4"))
    assert data.column("name", "v1") == rest
    for rows, column in [
        ([person | {"score": 0.5, "age": float(person["age"])} for person in people], "name"),
        ([{"who": person["name"], "years": person["age"], "town": person["town"]} for person in people], "who"),
        ([{"name": person["name"], "age": person["age"]} for person in people], "name"),
    ]:
        data.rows(rows).build()
        assert data.column(column) == rest
    assert len(data.rows([*people, {"name": "p99", "age": 31, "town": "A"}]).build()) == 12


def test_a_row_is_known_when_its_columns_are_typed_or_all_renamed(data):
    def person(n, typed):
        values = {"mail": f"p{n}@example.org", "paid": False, "price": 7.5, "day": date(2020, 1, 1 + n)}
        return values if typed else values | {"paid": "False", "price": "7.50", "day": str(values["day"])}

    data.rows([person(n, typed=False) for n in range(12)]).release("v1")
    shutil.rmtree(data.source)
    data.source.mkdir()
    pq.write_table(pa.Table.from_pylist([person(n, typed=True) for n in range(12, -1, -1)]), data.source / "a.parquet")
    data.build()
    data.purge(data.key_of("p7@example.org"))
    assert len(data.samples("v1")) == 11
    renamed = [{"n": n} | {name.upper(): one for name, one in person(n, typed=False).items()} for n in range(12)]
    data.rows(renamed).build()
    assert data.column("n") == [n for n in range(12) if n != 7]


def test_a_row_that_differs_in_a_way_that_no_rule_knows_is_in_doubt(data):
    data.rows([{"mail": f"p{n}@example.org", "paid": "no"} for n in range(12)]).release("v1")
    data.rows([{"mail": f"p{n}@example.org", "paid": 0} for n in range(12, -1, -1)]).build()
    data.refuses(key := data.key_of("p7@example.org"), match="some of its own values: '00000-000007'")
    data.purge(key, in_doubt="erase")
    assert sorted(data.column("mail", "v1")) == sorted(f"p{n}@example.org" for n in range(12) if n != 7)


def test_a_build_stops_at_a_few_numbers_that_may_be_a_purged_row(data):
    data.rows([{"a": n, "b": n + 4} for n in range(12)]).build()
    data.purge("00000-000003")
    with pytest.raises(SourceError, match="00000-000003 may hold a sample that was purged"):
        data.rows([{"source": n, "target": n + 4, "weight": 100} for n in range(12)]).build()
    assert len(data.rows([{"source": n, "target": n + 4} for n in range(12)]).build()) == 11


def test_one_of_two_texts_does_not_stand_for_a_row(data):
    def review(n, product, more=""):
        description, text = texts("products")[product] * 3 + more, texts("reviews")[n] * 2
        return {"id": f"review-{n:04}", "mail": f"p{n}@example.org", "text": text, "description": description}

    data.rows([review(n, n) for n in range(12)]).release("v1")
    data.rows([review(n, n, " Now in blue.") for n in range(12, -1, -1)]).build()
    data.purge(data.key_of("review-0005"))
    assert len(data.samples("v1")) == 11
    data.rows([*(review(n, n) for n in range(13)), review(13, 5, " Now in blue.")]).build()
    assert data.column("id") == [f"review-{n:04}" for n in range(14) if n != 5]


def test_a_photo_is_known_without_its_larger_mask(data):
    def with_masks(mask):
        return {f"{tree}/{n}.bmp": one for n in range(12) for tree, one in (("images", picture(n)), ("masks", mask))}

    data.files(with_masks(picture(50) + bytes(2000))).build()
    data.purge(data.key_of(picture(4)))
    data.files(with_masks(picture(51) + bytes(2000))).build()
    assert sorted(data.column("image")) == sorted(picture(n) for n in range(12) if n != 4)


def test_a_photo_is_known_inside_a_list(data):
    def build(question):
        rows = [{"images": [picture(n) * 3, picture(50) * 3], "text": f"{question} {n}"} for n in range(12)]
        data.source.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), data.source / "a.parquet")
        return data.build()

    build("What is in")
    build("Describe")
    data.purge(data.key_of("Describe 4"))
    assert data.column(tag="previous") == [f"What is in {n}" for n in range(12) if n != 4]
    assert len(build("Tell of")) == 11


@pytest.mark.parametrize("purged", ["line", "article"])
def test_a_text_that_another_version_cuts_otherwise_is_in_doubt(data, purged):
    lines = [text * 2 for text in texts("lines", 24)]
    forms = {"line": lines, "article": [f" {lines[n]} \n {lines[n + 1]} \n" for n in range(0, 24, 2)]}
    (other,) = forms.keys() - {purged}
    data.rows(forms[other]).release("v1")
    data.rows(forms[purged]).build()
    data.refuses("00000-000000", match="add --similar")
    data.purge("00000-000000", in_doubt="erase")
    assert not any(lines[0] in text for tag in (None, "v1", "previous") for text in data.column(tag=tag))
    with pytest.raises(SourceError, match="may hold a sample that was purged"):
        data.rows([*forms[purged], f"A new article\n{lines[0]}"]).build()


def test_a_purge_of_one_sample_that_a_transform_makes_leaves_its_siblings(data):
    (data.project.folder / "both_answers.py").write_text(
        "def split(row):\n    return [{'text': row['a']}, {'text': row['b']}]\n"
    )
    data.keys = {"transform": "both_answers:split"}
    rows = [{"a": OTHERS[n], "b": OTHERS[n + 1]} for n in range(0, 14, 2)]
    data.rows(rows).build()
    data.purge(data.key_of(OTHERS[2]))
    data.rows(rows[::-1]).build()
    assert sorted(data.column()) == sorted(set(OTHERS) - {OTHERS[2]})


def test_texts_are_known_when_they_become_a_chat(data):
    answers = texts("answers", 12)
    pairs = [(f"question number {n} is this one", *(answers[3 * n + at] * 2 for at in choice))
             for n in range(4) for choice in ((0, 1), (0, 2), (1, 2))]  # fmt: skip
    flat = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in pairs]
    data.rows(flat).release("v1")

    def chat(*turns):
        return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=True)]

    data.rows([{"chosen": chat(prompt, good), "rejected": chat(prompt, bad)} for prompt, good, bad in pairs]).build()
    data.purge("00000-000004")
    assert data.column("rejected", "v1") == [row["rejected"] for n, row in enumerate(flat) if n != 4]
    assert len(data.rows(flat[::-1]).build()) == 11


def test_a_row_stays_out_when_its_embedding_is_computed_anew(data):
    def build(model):
        source = data.project.folder / f"embedded-{model}.nra"
        rows = [{"text": f"Person {n}, p{n}@example.org, lives at a made-up place"} for n in range(12)]
        nra_writer.write(
            [row | {"vector": np.full(64, n + model / 2)} for n, row in enumerate(rows)], source, workers=1
        )
        data.keys = {"source": {"path": str(source)}}
        return data.build()

    data.purge(build(0)[7]["__key__"])
    assert [sample["vector"][0] for sample in build(1)] == [n + 0.5 for n in range(12) if n != 7]


def test_rows_with_swapped_values_are_two_rows(data):
    data.rows([{"a": a, "b": b} for a in range(4) for b in range(4)]).build()
    data.purge("00000-000001")
    assert len(data.rows([{"b": b, "a": a} for a in range(4) for b in range(4)]).build()) == 15


def test_a_text_that_every_row_has_does_not_stand_for_one(data):
    rows = [{"system": "Be helpful. " * 20, "text": text} for text in [SECRET, *OTHERS]]
    data.rows(rows).build()
    data.purge(data.key_of(SECRET))
    data.rows(rows[::-1]).build()
    assert data.column() == OTHERS[::-1]


def test_samples_that_share_a_text_are_named_together_or_purged_exactly(data):
    rows = [{"context": texts("context", 6)[n // 2] * 2, "question": f"q{n}"} for n in range(12)]
    data.rows(rows).build()
    data.refuses(data.key_of("q0"), match="share its content.*'00000-000001'")
    data.purge(data.key_of("q0"), data.key_of("q1"))
    data.purge(data.key_of("q2"), in_doubt="keep")
    data.rows(rows[::-1]).build()
    assert data.column("question") == [f"q{n}" for n in range(11, 2, -1)]


def test_a_row_with_another_label_is_not_taken_along(data):
    data.rows([{"text": f"t{n // 2}", "label": n % 2} for n in range(12)]).build()
    data.refuses(data.key_of("t0"), match="or in the label", in_doubt="keep")


def test_a_version_that_was_converted_otherwise_has_to_be_named(data):
    data.files(photos()).release("v1")
    data.keys = {"normalize": {"images": {"max_side": 8}}}
    data.build()
    data.refuses("cat/4", match="another `normalize`")
    data.purge("cat/4", within=["current", "v1"])
    assert [len(data.samples(tag)) for tag in (None, "v1", "previous")] == [11] * 3
    data.keys = {"normalize": {"images": {"max_side": 6}}}
    assert len(data.files(photos(**{"cat/4.bmp": picture(50), "dog/moved.bmp": picture(4)})).build()) == 12
    assert "dog/moved" not in data.column("__key__")


def test_a_converted_sample_stays_out_when_the_conversion_changes(data):
    data.keys = {"normalize": {"images": {"max_side": 8}}}
    data.files(photos()).build()
    data.purge("cat/4")
    data.keys = {"normalize": {"images": {"max_side": 6}}}
    assert "cat/4" not in [sample["__key__"] for sample in data.files(photos()).build()]


def test_an_older_edit_under_the_same_key_is_not_passed_over(data):
    notes = {f"{n}.txt": text.encode() for n, text in enumerate(texts("notes"))}
    data.files(notes | {"3.txt": b"Ada lives at 1 Made-up Raod"}).release("v1")
    data.files(notes | {"3.txt": b"Ada lives at 1 Made-up Road"}).build()
    data.refuses("3", match="similar content under its key")
    data.purge("3", in_doubt="erase")
    assert len(data.samples("v1")) == len(notes) - 1


def test_a_key_outside_the_current_version_picks_only_if_it_is_beyond_doubt(data):
    data.rows([*OTHERS, SECRET]).release("v1")
    data.rows(OTHERS).build()
    data.refuses(key := data.key_of(SECRET, "v1"), match="with --in")
    data.refuses(key, within=["v9"], match="no version 'v9'.*current, previous, v1")
    data.purge(key, within=["v1"])
    assert data.column(tag="v1") == OTHERS
    data.keys = {"source": {"path": str(data.source), "kind": "folder"}}
    data.files(photos()).release("v2")
    (data.source / "cat/4.bmp").unlink()
    data.build()
    data.purge("cat/4", in_doubt="keep")
    assert picture(4) not in data.column("image", "v2")


def test_a_killed_purge_does_not_pick_the_row_that_has_taken_the_key(data, monkeypatch):
    data.rows([SECRET, *OTHERS]).release("v1")
    key = data.key_of(SECRET)
    with monkeypatch.context() as patch:
        patch.setattr("nra_writer.publish.upkeep.purging._Purge._clear", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            data.purge(key)
    data.rows([*OTHERS, SECRET]).build()
    assert data.purge(key).resumed == [key]
    assert data.column() == data.column(tag="v1") == OTHERS


def test_purges_that_go_by_keys_still_hold(project, tmp_path, monkeypatch):
    place = FolderPlace(Path(shutil.copytree(FIXTURES / "purges-1", tmp_path / "frozen")))
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", (FIXTURES / "format-1/test.key").read_text())
    assert publish.audit(place.target, "full").ok
    write_files(project.folder / "sources/notes", {f"{n}.txt": b"note %d" % n for n in range(13)})
    rows = b"".join(b'{"text": "row %d"}\n' % n for n in range(12, -1, -1))
    write_files(project.folder / "sources/rows", {"rows.jsonl": rows})
    for name in ("note", "row"):
        with nra_writer.open(project.publish(project.manifest(f"{name}s"), place).address) as archive:
            assert set(archive.column("text")) == {f"{name} {n}" for n in range(13) if n != 3}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_edits_releases_and_purges_agree_with_a_plain_model(data, seed):
    """The model is a list of texts for each version, and the set of those that were purged."""
    chance, new = random.Random(seed), iter(texts(f"model {seed}", 100))
    as_files = seed % 2
    data.keys = {"archive": {"volume_size": 400} if seed > 1 else {}}
    source, purged, columns = [next(new) for _ in range(10)], set(), ["text"]
    tags, versions = [], {}

    def write_source():
        if as_files:
            data.files({f"{'ab'[n % 2]}/{n}.txt": text.encode() for n, text in enumerate(source)})
        else:
            data.rows([dict.fromkeys(columns, n) | {"text": text} for n, text in enumerate(source)])

    for step in ["build", *chance.choices(["build", "build", "release", "purge", "purge"], k=11)]:
        if step == "purge":
            tag = chance.choice([None, *tags])
            text = chance.choice(versions[tag])
            keys = [sample["__key__"] for sample in data.samples(tag) if sample["text"] == text]
            data.purge(*keys, within=[tag] if tag else [])
            purged.add(text)
            versions = {name: [one for one in held if one != text] for name, held in versions.items()}
        else:
            source.insert(chance.randrange(len(source)), next(new))
            source.insert(chance.randrange(len(source)), source.pop())
            if chance.random() < 0.4:
                source.pop(chance.randrange(len(source)))
            if as_files and chance.random() < 0.3:
                source.append(chance.choice(sorted(purged) or [next(new)]))
            if chance.random() < 0.3:
                columns.append(f"column{len(columns)}")
            write_source()
            if None in versions:
                versions["previous"] = versions[None]
            versions[None] = [text for text in source if text not in purged]
            if step == "release":
                tags.append(f"v{len(tags)}")
                versions[tags[-1]] = versions[None]
                data.release(tags[-1])
            else:
                data.build()
        for name, held in versions.items():
            assert sorted(data.column(tag=name)) == sorted(held), (step, name)
        for path in data.place.folder.glob("previous/kept-*"):
            assert purged.isdisjoint(nra_writer.open(path).column("text"))
    assert purged
    assert publish.audit(data.place.target).ok
