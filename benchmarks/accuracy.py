"""The same small network, trained in an exact shuffle, in runs, and unshuffled to show what a bad order costs.

    python -m benchmarks.accuracy FOOD_101 WORK_FOLDER

The training photos are multiplied as for the other benchmarks, so that an epoch is several windows. They are sorted by
class, which is the worst order for runs.
"""

import argparse
import statistics
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

import nra_writer
from benchmarks.corpus import photo_corpus
from examples.train_classifier import small_network
from nra_reader.training import ImageBatches, Loader

ORDERS: dict[str, dict[str, Any]] = {"exact": {}, "run_length=16": {"run_length": 16}, "unshuffled": {"shuffle": False}}
_SIDE = 32
_BATCH = 32


def decoded(folder: Path, archive: Path) -> dict[str, Any]:
    """Pack `folder` unless `archive` exists, and return its photos as one batch, so that they are decoded only once."""
    if not archive.exists():
        nra_writer.pack([folder], archive, encrypt=False, check="none")
    data = nra_writer.open(archive)
    return ImageBatches(_SIDE)(data[:])


def accuracy(archive: Path, train: dict[str, Any], held_out: dict[str, Any], epochs: int, **order: Any) -> float:
    """Train a new network in the order that a Loader gives with `order`, and return its accuracy on `held_out`."""
    rows = {key: row for row, key in enumerate(train["__key__"])}
    loader = Loader(nra_writer.open(archive, transform=itemgetter("__key__")), _BATCH, drop_last=True, **order)
    torch.manual_seed(order["seed"])
    model = small_network(len(loader.data.features["label"]["names"]))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=epochs * len(loader))
    for _ in range(epochs):
        for keys in loader:
            batch = [rows[key] for key in keys]
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(train["image"][batch]), train["label"][batch])
            loss.backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        model.eval()
        predicted = model(held_out["image"]).argmax(1)
        return (predicted == held_out["label"]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("real", type=Path, help="holds train/ and validation/, each with class folders")
    parser.add_argument("work", type=Path, help="where the corpus and the archives are kept")
    parser.add_argument("--photos", type=int, default=4688)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    archive = options.work / f"train-{options.photos}.nra"
    corpus = photo_corpus(options.real / "train", options.photos, options.work / "train")
    train = decoded(corpus, archive)
    held_out = decoded(options.real / "validation", options.work / "validation.nra")
    for name, order in ORDERS.items():
        scores = [
            accuracy(archive, train, held_out, options.epochs, seed=seed, **order) for seed in range(options.seeds)
        ]
        print(f"{name}: {statistics.mean(scores):.1%} ({min(scores):.1%} to {max(scores):.1%})", flush=True)


if __name__ == "__main__":
    main()
