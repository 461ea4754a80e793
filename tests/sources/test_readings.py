"""Layouts that are read with no flags, or refused with the right reading among those offered."""

import gzip
import io
import json
import pickle
import random
import struct

import numpy as np
import pytest
from PIL import Image

from nra_writer import NraError, SourceError
from nra_writer.sources import decided_and_listed
from tests.support.hub_datasets import tar
from tests.support.layouts import table_of
from tests.support.sources import encoded, manifest_for, picture, read, write, zipped


def named(*names):
    """Each file holds its own name, so that a sample shows which files it has."""
    return {name: name for name in names}


def each(pattern, *values):
    return [pattern.format(value) for value in values]


def saved(save, *arrays, **by_name):
    save(file := io.BytesIO(), *arrays, **by_name)
    return file.getvalue()


def noise(seed, shift=0):
    grid = Image.frombytes("RGB", (8, 8), random.Random(seed).randbytes(192)).resize((68, 64), Image.BILINEAR)
    return encoded(grid.crop((shift, 0, 64 + shift, 64)))


CLASSES = named(*each("cat/{}.jpg", 1, 2), *each("dog/{}.jpg", 1, 2))
FLAT = named(*each("img/a{}.jpg", 1, 2, 3))
PIXELS = np.arange(12, dtype="uint8").reshape(3, 2, 2)

# The files, the number of samples, and one sample: its key, split and fields.
RIGHT = {
    "suffixes on both trees": (
        named(*each("leftImg8bit/{}_1_leftImg8bit.png", "train/ulm/ulm", "val/bonn/bonn"))
        | named(*each("gtFine/{}_1_gtFine_color.png", "train/ulm/ulm", "val/bonn/bonn")),
        2,
        (
            "leftImg8bit/val/bonn/bonn_1_leftImg8bit",
            "validation",
            {
                "image": "leftImg8bit/val/bonn/bonn_1_leftImg8bit.png",
                "gtfine": "gtFine/val/bonn/bonn_1_gtFine_color.png",
                "group": "bonn",
            },
        ),
    ),
    "a split joined to annot": (
        named(*each("{}/1.png", "train", "trainannot", "test", "testannot")),
        2,
        ("test/1", "test", {"image": "test/1.png", "annot": "testannot/1.png"}),
    ),
    "a tree for each split": (
        named(*each("{}/1.png", "train_images", "train_masks", "test_images", "test_masks")),
        2,
        ("test_images/1", "test", {"image": "test_images/1.png", "mask": "test_masks/1.png"}),
    ),
    "another suffix in each split": (
        named("training/images/21_training.tif", "training/mask/21_training_mask.gif")
        | named("test/images/01_test.tif", "test/mask/01_test_mask.gif"),
        2,
        ("test/images/01_test", "test", {"image": "test/images/01_test.tif", "mask": "test/mask/01_test_mask.gif"}),
    ),
    "prefixes in one folder": (
        named(*each("img_{}.png", 1, 2, 3), *each("mask_{}.png", 1, 2, 3)),
        3,
        ("img_2", None, {"image": "img_2.png", "mask": "mask_2.png"}),
    ),
    "a folder for each sample": (
        named(*each("{}/photo.jpg", "p1", "p2"), *each("{}/depth.png", "p1", "p2")),
        2,
        ("p2/photo", None, {"photo": "p2/photo.jpg", "depth": "p2/depth.png"}),
    ),
    "volumes and their labels": (
        named(*each("imagesTr/la_{}.nii.gz", 3, 4), *each("labelsTr/la_{}.nii.gz", 3, 4)),
        2,
        ("imagesTr/la_3.nii", None, {"file": "imagesTr/la_3.nii.gz", "labels": "labelsTr/la_3.nii.gz"}),
    ),
    "splits joined to classes": (
        named(*each("{}/1.jpg", "trainA", "trainB", "testA", "testB")),
        4,
        ("testB/1", "test", {"image": "testB/1.jpg", "label": "B"}),
    ),
    "numbered parts": (named("part1/1.jpg", "part2/2.jpg"), 2, ("part2/2", None, {"image": "part2/2.jpg"})),
    "labels in a list for one split": (
        named("train/n1/images/a1.jpg", "train/n2/images/b1.jpg", "val/images/v1.jpg")
        | {"val/val_annotations.txt": "v1.jpg\tn2\t0\t3\n"},
        3,
        (
            "val/images/v1",
            "validation",
            {"image": "val/images/v1.jpg", "label": "n2", "column_3": "0", "column_4": "3"},
        ),
    ),
    "a count and a header above a list": (
        FLAT | {"attributes.txt": "3\nBald Young\na1.jpg -1  1\na2.jpg 1 -1\na3.jpg 1 1\n"},
        3,
        ("img/a2", None, {"image": "img/a2.jpg", "bald": "1", "young": "-1"}),
    ),
    "numbered captions": (
        FLAT | {"tokens.txt": "".join(f"a{n}.jpg#{k}\tA dog, no. {n}{k}\n" for n in (1, 2, 3) for k in (0, 1))},
        6,
        ("img/a2-row2", None, {"image": "img/a2.jpg", "text": "A dog, no. 21"}),
    ),
    "a table with no header": (
        FLAT | {"labels.csv": "a1.jpg,cat\na2.jpg,dog\na3.jpg,cat\n"},
        3,
        ("img/a1", None, {"image": "img/a1.jpg", "label": "cat"}),
    ),
    "lists of what is held out": (
        FLAT | {"testing_list.txt": "img/a1.jpg\n", "validation_list.txt": "img/a2.jpg\n"},
        3,
        ("img/a3", "train", {"image": "img/a3.jpg"}),
    ),
    "an object by the files' names": (
        FLAT | {"info.json": json.dumps({f"a{n}.jpg": {"age": n} for n in (1, 2, 3)})},
        3,
        ("img/a3", None, {"image": "img/a3.jpg", "key": "a3.jpg", "age": 3}),
    ),
    "one XML file": (
        FLAT
        | {"all.xml": "<a>" + "".join(f'<image name="a{n}.jpg"><box x="{n}"/></image>' for n in (1, 2, 3)) + "</a>"},
        3,
        ("img/a3", None, {"image": "img/a3.jpg", "name": "a3.jpg", "box": [{"x": "3"}]}),
    ),
    "two lists of the same files": (
        FLAT | {"img/text.txt": "a1 one\na2 two\n", "text.txt": "a1 M one\na2 F two\na3 F three\n"},
        3,
        ("img/a2", None, {"image": "img/a2.jpg", "text": "F two", "text_text": "two"}),
    ),
    "boxes in a table of all and in one for each split": (
        FLAT
        | {"all.csv": "filename,xmin\na1.jpg,1\na2.jpg,2\na3.jpg,3\n"}
        | {"train.csv": "filename,xmin\na1.jpg,1\na2.jpg,2\n", "test.csv": "filename,xmin\na3.jpg,3\n"},
        3,
        ("img/a3", "test", {"image": "img/a3.jpg", "annotations": [{"xmin": "3"}]}),
    ),
    "splits within a folder that is named like one": (
        named("train_data/rec/train/w1.jpg", "train_data/rec/test/w2.jpg")
        | {"train_data/rec/gt_train.txt": "train/w1.jpg\tone\n", "train_data/rec/gt_test.txt": "test/w2.jpg\ttwo\n"},
        2,
        ("train_data/rec/test/w2", "test", {"image": "train_data/rec/test/w2.jpg", "label": "two"}),
    ),
    "the same with no lists": (
        named("train_data/rec/train/w1.jpg", "train_data/rec/test/w2.jpg"),
        2,
        ("train_data/rec/test/w2", "test", {"image": "train_data/rec/test/w2.jpg"}),
    ),
    "a figure in images": (
        CLASSES | named("images/pipeline.jpg"),
        4,
        ("dog/1", None, {"image": "dog/1.jpg", "label": "dog"}),
    ),
    "tables whose names end in many ways": (
        dict.fromkeys(["cpu_24ae8d.csv", "nyc_taxi.csv"], "when,value\nnoon,1\n"),
        2,
        ("00001-000000", None, {"when": "noon", "value": "1", "subset": "nyc_taxi"}),
    ),
    "lists of folders": (
        named(*each("frames/{}.jpg", "kite/1", "kite/2", "pear/3")) | {"train.txt": "kite\n", "val.txt": "pear\n"},
        3,
        ("frames/kite/2", "train", {"image": "frames/kite/2.jpg", "group": "kite"}),
    ),
    "a table of the samples' folders": (
        named(*each("{}/scan.png", "p1", "p2"), *each("{}/mask.png", "p1", "p2")) | {"a.csv": "id,age\np1,30\np2,41\n"},
        2,
        ("p2/scan", None, {"scan": "p2/scan.png", "mask": "p2/mask.png", "id": "p2", "age": "41"}),
    ),
    "a second mask": (
        named("1.png", "1_mask.png", "2.png", "2_mask.png", "2_mask_1.png"),
        2,
        ("2", None, {"image": "2.png", "mask_0": "2_mask.png", "mask_1": "2_mask_1.png"}),
    ),
    "tracks of the same numbers in each class": (
        named(*(f"{sign}/00_0{n}.ppm" for sign in ("stop", "yield") for n in range(4))),
        8,
        ("yield/00_01", None, {"image": "yield/00_01.ppm", "label": "yield"}),
    ),
    "a list that is called a CSV": (
        named(*each("img/c{}.png", *range(30)))
        | {"labels.csv": "".join(each("img/c{}.png  0.5   mono\n", *range(30)))},
        30,
        ("img/c7", None, {"image": "img/c7.png", "labels_2": "0.5", "labels_3": "mono"}),
    ),
    "annotations for a few of many numbered photos": (
        named(*each("JPEGImages/00{}.jpg", *range(9)), "Annotations/001.jpg.xml", "Annotations/002.jpg.xml"),
        9,
        ("JPEGImages/002", None, {"image": "JPEGImages/002.jpg", "annotations": "Annotations/002.jpg.xml"}),
    ),
    "tasks with their own splits": (
        {
            f"{split}/t{n}.json": '{"train": [{"a": 1}], "test": [{"a": 2}]}'
            for split in ("training", "test")
            for n in range(9)
        },
        18,
        ("test/t1", "test", {"json": '{"train": [{"a": 1}], "test": [{"a": 2}]}'}),
    ),
    "a table for each folder of the same numbers": (
        named(*(f"site {site}/{n}.jpg" for site in (1, 2) for n in range(20)), "site 1.jpg")
        | {f"ages of site {site}.csv": "id,age\n" + "".join(each(f"{{}},{site}0\n", *range(20))) for site in (1, 2)},
        40,
        ("site 2/7", None, {"image": "site 2/7.jpg", "label": "site 2", "id": "7", "age": "20"}),
    ),
    "Kaldi": (
        named("wav/x.wav", "wav/y.wav")
        | {"data/train/wav.scp": "u1 wav/x.wav\n", "data/train/text": "u1 SAY  IT\n", "data/train/spk2utt": "s u1\n"}
        | {"data/test/wav.scp": "u1 wav/y.wav\n", "data/test/text": "u1 ONCE MORE\n"},
        2,
        ("wav/y", "test", {"audio": "wav/y.wav", "utterance": "u1", "text": "ONCE MORE"}),
    ),
    "the splits of data.yaml": (
        named("images/north/1.jpg", "images/south/2.jpg")
        | dict.fromkeys(["labels/north/1.txt", "labels/south/2.txt"], "0 1 1 1 1")
        | {"data.yaml": "train: images/north\nval: images/south\nnames: [kite]\n"},
        2,
        ("images/south/2", "validation", {"image": "images/south/2.jpg", "labels": "0 1 1 1 1"}),
    ),
    "a table for each subject": (
        {f"{split}/{name}_{split}.csv": f"q,n\n{name}?,1\n" for split in ("dev", "test") for name in ("art", "law")},
        4,
        ("test/00001-000000", "test", {"q": "law?", "n": "1", "subset": "law"}),
    ),
    "questions in paragraphs": (
        {"a.json": json.dumps({"data": [{"t": "T", "paragraphs": [{"c": "C", "qas": [{"q": 1}, {"q": 2}]}]}]})},
        2,
        ("00000-000001", None, {"q": 2, "c": "C", "t": "T"}),
    ),
    "splits as keys": (
        {"a.json": json.dumps({"train": [{"n": 1}, {"n": 2}], "test": [{"n": 3}]})},
        3,
        ("test/00000-000002", "test", {"n": 3, "key": "test"}),
    ),
    "rows that are arrays": (
        {"a.json": json.dumps({"columns": ["a", "b"], "data": [[1, 2], [3, 4]]})},
        2,
        ("00000-000001", None, {"a": 3, "b": 4}),
    ),
    "sentences in blocks": (
        {"x-train.conllu": "1\ta\n2\tb\n\n1\tc\n\n", "x-dev.conllu": "1\td\n", "eval.log": "ok"},
        3,
        ("train/00000-000000", "train", {"text": "1\ta\n2\tb"}),
    ),
    "aligned languages": (
        {f"val.{code}.gz": gzip.compress(f"{code} 1\n{code} 2\n{code} 3\n".encode()) for code in ("de", "en")},
        3,
        ("validation/00000-000001", "validation", {"de": "de 2", "en": "en 2"}),
    ),
    "idx": (
        {
            "t10k-images-idx3-ubyte": struct.pack(">4I", 0x803, 3, 2, 2) + PIXELS.tobytes(),
            "t10k-labels-idx1-ubyte": struct.pack(">2I", 0x801, 3) + bytes([7, 8, 9]),
        },
        3,
        ("test/8/00000-000001", "test", {"image": [[4, 5], [6, 7]], "label": 8}),
    ),
    "npz": (
        {"a.npz": saved(np.savez, x_train=PIXELS, y_train=np.arange(3), x_test=PIXELS[:1], y_test=np.array([5]))},
        4,
        ("test/5/00000-000000", "test", {"x": [[0, 1], [2, 3]], "label": 5}),
    ),
    "one folder in several zips": (
        {f"bugs-00{n}.zip": zipped(named(f"bugs/ant/{n}.jpg", f"bugs/bee/{n}.jpg")) for n in (1, 2)},
        4,
        ("bugs/bee/2", None, {"image": "bugs/bee/2.jpg", "label": "bee"}),
    ),
}

OFFERED = {
    "two sizes": (
        named(*each("HR/{}.png", "kite", "pear", "shed"), *each("LR/X2/{}x2.png", "kite", "pear", "shed")),
        3,
        ("HR/pear", None, {"hr": "HR/pear.png", "x2": "LR/X2/pearx2.png"}),
    ),
    "two levels of classes": (
        named(*(f"{script}/character{k}/{script}{k}.png" for script in ("greek", "latin") for k in (1, 2))),
        4,
        ("latin/character1/latin1", None, {"image": "latin/character1/latin1.png", "label": "latin/character1"}),
    ),
    "classes in names": (
        named(*(f"{digit}_{who}_{n}.wav" for digit in (0, 1) for who in ("north", "south") for n in (0, 1))),
        8,
        ("1_north_0", None, {"audio": "1_north_0.wav", "label": "1", "part2": "north"}),
    ),
    "classes of several words in names": (
        named(*each("great_dane_{}.jpg", 1, 2, 3), *each("pug_{}.jpg", 1, 2, 3)),
        6,
        ("great_dane_2", None, {"image": "great_dane_2.jpg", "label": "great_dane"}),
    ),
    "numbered splits": (
        FLAT | {"Eval/list_eval_partition.txt": "a1.jpg 0\na2.jpg 1\na3.jpg 2\n"},
        3,
        ("img/a2", "validation", {"image": "img/a2.jpg", "split": "1"}),
    ),
    "a chain of lists": (
        CLASSES
        | {"images.txt": "1 cat/1.jpg\n2 cat/2.jpg\n3 dog/1.jpg\n4 dog/2.jpg\n"}
        | {"train_test_split.txt": "1 1\n2 0\n3 1\n4 0\n"},
        4,
        ("dog/2", "test", {"image": "dog/2.jpg", "label": "dog", "id": "4", "split": "0"}),
    ),
    "a photo outside the classes": (
        CLASSES | named("3.jpg", "4.jpg"),
        6,
        ("3", None, {"image": "3.jpg", "label": None}),
    ),
    "no header": (
        {"train.tsv": "the film was great,  truly\t1\nawful\t0\nfine\t1\n"},
        3,
        ("train/00000-000001", "train", {"column_1": "awful", "column_2": "0"}),
    ),
    "tables of two kinds": (
        {"users/data.csv": "uid,town\n1,Ulm\n", "orders/data.csv": "order,price\n1,2\n3,4\n"},
        1,
        ("00000-000000", None, {"uid": "1", "town": "Ulm"}),
    ),
    "texts beside their labels": (
        {"train_text.txt": "so good\nso bad\nfine\n", "train_labels.txt": "2\n0\n1\n"},
        3,
        ("train/00000-000001", "train", {"text": "so bad", "label": 0}),
    ),
    "arrays under their splits": (
        {"a.json": json.dumps({"train": [["hi", "greet"]], "test": [["bye", "leave"]]})},
        2,
        ("test/00000-000001", "test", {"column_1": "bye", "column_2": "leave", "key": "test"}),
    ),
    "two dates with one mask and a list": (
        named(*(f"{side}/{place}.png" for side in ("A", "B", "label") for place in ("kite", "pear", "shed")))
        | {"list/train.txt": "kite.png\npear.png\n", "list/val.txt": "shed.png\n"},
        3,
        ("A/shed", "validation", {"a": "A/shed.png", "b": "B/shed.png", "labels": "label/shed.png"}),
    ),
    "many references for each line": (
        {
            f"set.{split}.{field}": f"{field} a\n{field} b\n{field} c\n"
            for split in ("valid", "test")
            for field in ("orig", *each("simp.{}", *range(5)))
        },
        6,
        ("test/00000-000002", "test", {"orig": "orig c"} | {f"simp_{n}": f"simp.{n} c" for n in range(5)}),
    ),
    "splits of rows among other documents": (
        {f"other/{kind}/{name}{n}.json": "{}" for kind, name in (("x", "fold"), ("y", "part")) for n in range(20)}
        | {"stats.csv": "other/x/fold1.json,377\nother/x/fold2.json,12\n"}
        | {"bank/train.csv": "text,intent\nhi,greet\n", "bank/test.csv": "text,intent\nbye,leave\n"},
        2,
        ("test/00000-000000", "test", {"text": "bye", "intent": "leave"}),
    ),
    "a folder that is no part of the pairs": (
        named(*each("{}/1.png", "original_png", "noisy5"), "original/77.jpg"),
        1,
        ("original_png/1", None, {"image": "original_png/1.png", "noisy5": "noisy5/1.png"}),
    ),
    "classes in the names of one split": (
        named(*each("train/cat.{}.jpg", 1, 2, 3), *each("train/dog.{}.jpg", 1, 2, 3), "test/1.jpg"),
        7,
        ("train/dog.2", "train", {"image": "train/dog.2.jpg", "label": "dog"}),
    ),
    "two trees of the same classes": (
        named(*(f"{tree}/{topic}/{n}.txt" for tree in ("long", "short") for topic in ("art", "law") for n in (1, 2))),
        4,
        ("long/law/1", None, {"long": "long/law/1.txt", "short": "short/law/1.txt", "label": "law"}),
    ),
    "a table among its notes": (
        {"iris.data": "".join(f"5.{n},setosa\n" for n in range(9)), "iris.names": "Title", "Index": "x"},
        9,
        ("00000-000000", None, {"column_1": "5.0", "column_2": "setosa"}),
    ),
    "a file of lines for each class": (
        {f"films.{mood}": "".join(f"a {mood} word on film {n}\n" for n in range(300)) for mood in ("neg", "pos")},
        600,
        ("00001-000002", None, {"text": "a pos word on film 2", "subset": "pos"}),
    ),
    "an array for each class": (
        {f"{name}.npy": saved(np.save, np.ones((1000, 1), "uint8")) for name in ("cat", "dog")},
        2000,
        ("dog/00001-000000", None, {"tensor": [1], "label": "dog"}),
    ),
    "tables that share their ids": (
        {"ratings.csv": "user,film,stars\nu,f,4\nv,f,5\n", "tags.csv": "user,film,tag\nu,f,fun\n"},
        2,
        ("00000-000001", None, {"user": "v", "film": "f", "stars": "5"}),
    ),
    "a project's data beside its results": (
        named(*each("data/{}", *CLASSES), *each("results/epoch_{}.jpg", *range(20))),
        4,
        ("data/dog/1", None, {"image": "data/dog/1.jpg", "label": "dog"}),
    ),
    "a table of far more files than are there": (
        FLAT
        | {"meta/human.xlsx": b"PK", "meta/all.csv": "filename,take\n" + "".join(each("a{0}.jpg,t{0}\n", *range(20)))},
        3,
        ("img/a2", None, {"image": "img/a2.jpg", "take": "t2"}),
    ),
    "two editions with their splits as keys": (
        {f"{name}.json": json.dumps({"train": [{"a": name}], "test": [{"a": 1}]}) for name in ("full", "small")},
        2,
        ("train/00000-000000", "train", {"a": "small", "key": "train"}),
    ),
    "tagged sentences in tables": (
        dict.fromkeys(["train.tsv", "devel.tsv"], "".join(each("Kite{}\tB\nrose\tO\n\n", *range(6)))),
        12,
        ("validation/00000-000002", "validation", {"text": "Kite2\tB\nrose\tO"}),
    ),
    "a table named like a split beside Pascal VOC": (
        named("JPEGImages/a1.jpg", "JPEGImages/a2.jpg", "Annotations/a1.xml", "Annotations/a2.xml")
        | {"ImageSets/Main/train.txt": "a1\n", "ImageSets/Main/val.txt": "a2\n"}
        | {"test.csv": "filename,xmin\na1.jpg,1\na2.jpg,2\n"},
        2,
        ("JPEGImages/a2", "validation", {"image": "JPEGImages/a2.jpg", "annotations": "Annotations/a2.xml"}),
    ),
    "a long table beside its plots": (
        named(*each("plots/{}.png", *range(12)))
        | {"sales.csv": "day,sum\n" + "".join(each("d{0},{0}\n", *range(200)))},
        200,
        ("00000-000007", None, {"day": "d7", "sum": "7"}),
    ),
    "two pictures for each file of boxes": (
        named(*(f"{g}/{g}{n}_{kind}.jpg" for g in (101, 102) for n in range(3) for kind in ("temp", "shot")))
        | named(*(f"{g}_boxes/{g}{n}.txt" for g in (101, 102) for n in range(3))),
        6,
        (
            "102/1021_shot",
            None,
            {"shot": "102/1021_shot.jpg", "temp": "102/1021_temp.jpg", "boxes": "102_boxes/1021.txt", "group": "102"},
        ),
    ),
    "splits that are copies from a folder of all": (
        named(*each("all/p{}.jpg", *range(5)), "train/p0.jpg", "train/p1.jpg", "test/p2.jpg")
        | {"labels.csv": "file_id,label\n" + "".join(each("p{0},k{0}\n", *range(5)))},
        5,
        ("all/p2", None, {"image": "all/p2.jpg", "file_id": "p2", "label": "k2"}),
    ),
    "kinds within kinds": (
        named(
            "fruit/apple/gala/g.jpg", "fruit/apple/fuji/f.jpg", "fruit/kiwi/k.jpg", "milk/oat/o.jpg", "milk/soy/s.jpg"
        ),
        5,
        ("fruit/apple/gala/g", None, {"image": "fruit/apple/gala/g.jpg", "label": "gala"}),
    ),
    "a second set of arrays": (
        {f"x_{name}.npy": saved(np.save, PIXELS) for name in ("test", "dig")}
        | {f"y_{name}.npy": saved(np.save, np.arange(3)) for name in ("test", "dig")},
        3,
        ("1/00000-000001", None, {"x": [[4, 5], [6, 7]], "label": 1}),
    ),
    "tagged splits beside a list of tags": (
        {f"data/{split}/a.txt": "Kite B-X\nrose O\n\n" * 4 for split in ("train", "test")}
        | {"docs/tags.txt": "X\n\nY\n"},
        8,
        ("test/00000-000001", "test", {"text": "Kite B-X\nrose O"}),
    ),
    "one XML file beside lists of its folds": (
        {"all.xml": "<a>" + "".join(each('<p id="p{}"/>', *range(40))) + "</a>"}
        | {f"folds/{kind}/fold{n}.txt": "p1\n" for kind in ("easy", "hard") for n in range(5)},
        40,
        ("00000-000003", None, {"id": "p3"}),
    ),
    "tagged splits for each domain": (
        {
            f"{domain}/{split}.txt": "Kite\tB-X\nrose\tO\n\n" * (2 + len(domain))
            for domain in ("ai", "law", "food", "music")
            for split in ("train", "dev", "test")
        },
        66,
        ("test/00003-000000", "test", {"text": "Kite\tB-X\nrose\tO", "subset": "music"}),
    ),
    "a split's lines": ({"train.txt": "one\ntwo\n"}, 2, ("train/00000-000001", "train", {"text": "two"})),
}


def has(result, count, sample):
    key, split, fields = sample
    table = table_of(result)
    return len(table) == count and table.get(key) == (split, fields) and not result.rejected


@pytest.mark.parametrize("name", RIGHT)
def test_a_layout_is_read_with_no_flags_and_by_its_manifest(tmp_path, name):
    files, count, (key, split, fields) = RIGHT[name]
    result = read(write(tmp_path, files))
    table = table_of(result)
    assert (len(table), table.get(key), result.rejected) == (count, (split, fields), {})
    assert table_of(read(**decided_and_listed(manifest_for(tmp_path).source).candidate.as_manifest())) == table


@pytest.mark.parametrize("name", OFFERED)
def test_a_layout_in_doubt_is_offered(tmp_path, name):
    files, count, sample = OFFERED[name]
    with pytest.raises(SourceError, match="--reading N") as refusal:
        read(write(tmp_path, files))
    assert any(has(read(**reading), count, sample) for reading in refusal.value.readings), str(refusal.value)


def test_numbered_pictures_are_classes_unless_they_show_one_scene(tmp_path):
    left = {f"a/{n}.png": noise(n) for n in range(4)}
    classes = write(tmp_path / "classes", left | {f"b/{n}.png": noise(n + 10) for n in range(4)})
    assert [row["label"] for row in read(classes).rows] == [0] * 4 + [1] * 4
    for name, other in (("views", lambda n: noise(n, shift=2)), ("masks", lambda n: encoded(Image.new("L", (64, 64))))):
        with pytest.raises(SourceError) as refusal:
            read(write(tmp_path / name, left | {f"b/{n}.png": other(n) for n in range(4)}))
        assert [len(read(**reading).samples) for reading in refusal.value.readings[:2]] == [4, 8]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"data_batch_1": pickle.dumps({"data": bytes(99)}, 2)}, "data_batch_1 is a pickle"),
        ({"x_train.npy": saved(np.save, np.array([{}], object)), "a.npz": saved(np.savez, y=[1])}, "is a pickle"),
        ({"a.zip.001": b"PK", "a.zip.002": b"x"}, "a.zip.001 is one piece of a split archive"),
        ({"a.z01": b"PK", "a.zip": b"x"}, "a.z01 is one piece of a split archive"),
        (FLAT | named("img/a4.jpg", *each("boxes/{}.xml", *"wxyz")), "leaves out 4 files"),
        (FLAT | {"labels.txt": ""}, "labels.txt seems meant to describe the samples, and is empty"),
        ({"a.tar": tar([("set/train.zip", zipped(FLAT)), ("set/README", b"x")])}, "train.zip is a container within"),
        ({"train-idx3-ubyte": struct.pack(">4I", 0x803, 1 << 31, 2, 2)}, "train-idx3-ubyte is damaged .* cut short"),
        (FLAT | {"imagelabels.mat": b"\0"}, "imagelabels.mat seems to describe the samples"),
        (FLAT | {"ground_truth.txt": "4\n5\n4\n"}, "ground_truth.txt seems to describe the samples"),
        (FLAT | {"groups.json": '{"cat": ["a1.jpg", "a2.jpg"], "dog": ["a3.jpg"]}'}, "groups.json names the samples"),
        (
            {"train.en": "a\nb\nc\n", "train.de": "a\nb\nc\n", "val.en": "aaaa\nb\nc\nd\n", "val.de": "aaaa\n"},
            "val.de ends",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_reading_accounts_for_is_refused_by_name(tmp_path, files, words):
    with pytest.raises(NraError, match=words):
        read(write(tmp_path, files))


def test_hdf5_rows_are_samples(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train/images"], file["train/labels"] = PIXELS, np.arange(3)
    assert table_of(read(tmp_path))["train/2/00000-000002"] == ("train", {"image": [[8, 9], [10, 11]], "label": 2})


def test_the_names_in_a_zip_have_their_own_encoding(tmp_path):
    content = zipped({"crXme.jpg": picture(), "crXme.txt": "crème"}).replace(b"crXme", "crème".encode("cp437"))
    with pytest.raises(SourceError, match="zip_encoding"):
        read(write(tmp_path, {"a.zip": content}))
    assert read(tmp_path, zip_encoding="cp437").values["crème"]["text"] == "crème".encode()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ("{label}/{id", "braces are unbalanced"),
        ("{label}/{id}.png", r"No file matches \{label\}/\{id\}.png"),
        ({"image": "cat/{id}.jpg", "other": "dog/{_n}.jpg"}, "shares no part"),
        ({"image": "cat/{id}.jpg", "pet": "{pet}/{id}.jpg"}, "both a field and a part"),
        ("*" * 40 + "x", "over the limit"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(tmp_path, files, words):
    with pytest.raises(NraError, match=words):
        read(write(tmp_path, CLASSES), files=files)


def test_lines_of_labels_are_numbered_by_the_stated_names_and_a_missing_label_is_refused(tmp_path):
    write(tmp_path, {"a.text": "so good\nso bad\nfine\n", "a.mood": "glad\nsad\nodd\n"})
    settings = {"unit": "line", "files": {"text": "{id}.text", "mood": "{id}.mood"}, "label_names": ["sad", "glad"]}
    result = read(tmp_path, label="mood", **settings)
    assert ([row["mood"] for row in result.rows], list(result.rejected)) == ([1, 0], ["00000-000002"])
    with pytest.raises(NraError, match='is called "feeling"'):
        read(tmp_path, label="feeling", **settings)


def test_a_file_of_arrays_with_no_rows_is_an_empty_source(tmp_path):
    with pytest.raises(SourceError, match="nothing to pack"):
        read(write(tmp_path, {"a.npz": saved(np.savez)}), kind="arrays")


def test_a_script_beside_texts_that_are_cut_into_lines_changes_no_key(tmp_path):
    write(tmp_path, {"clean.py": "import os\n", "words.txt": "one\ntwo\n"})
    assert read(tmp_path, unit="line").values == {"00000-000000": {"text": "one"}, "00000-000001": {"text": "two"}}


def test_documents_whose_names_start_like_a_note_are_samples(tmp_path):
    names = ["about_dogs", "credit_report", "notes_on_kites", "terms_of_trade"]
    assert list(read(write(tmp_path, named(*each("{}.txt", *names), "README.txt"))).samples) == names


def test_a_split_whose_name_holds_the_word_class_is_not_stored_whole(tmp_path):
    with pytest.raises(SourceError, match="seems to hold many samples"):
        read(write(tmp_path, dict.fromkeys(each("classification_{}.txt", "train", "test"), "one\ntwo\n")))


def test_compressed_counts_beside_compressed_shards_leave_them_shards(tmp_path):
    shards = {f"b-{n}.tar.gz": gzip.compress(tar([(f"{n}.txt", b"x")])) for n in (0, 1)}
    result = read(write(tmp_path, {"a.json.gz": gzip.compress(b"{}"), **shards}))
    assert [shard.kind for shard in result.listing.shards] == ["webdataset", "webdataset"]
