"""Embed photos with a pretrained model, write the vectors to an archive, and train a linear probe from it over HTTP.

    python examples/linear_probe.py photos/

The folder holds `train/CLASS/*.jpg`, and a `validation` or `test` folder of the same classes.
"""

import argparse
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from train_classifier import served
from transformers import AutoModel

import nra_writer
from nra_writer.training import Collate, Loader


def embedded(photos: nra_writer.Archive, model: Any, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield a sample for each photo, with its key, its label and the model's vector for it as float16."""
    for batch in Loader(photos, 32, shuffle=False, collate_fn=Collate(options.device, size=options.size)):
        with torch.no_grad():
            vectors = model(batch["image"]).pooler_output.flatten(1).half()
        for key, vector, label in zip(batch["__key__"], vectors, batch["label"].tolist(), strict=True):
            yield {"__key__": key, "vector": vector, "label": label}


def train_probe(address: str, device: str) -> None:
    """Train one linear layer on an archive of vectors for ten epochs, and print its accuracy on each split."""
    train = nra_writer.open(address, split="train")
    probe = torch.nn.Linear(len(train[0]["vector"]), len(train.features["label"]["names"])).to(device)
    optimizer = torch.optim.AdamW(probe.parameters(), lr=3e-3)
    loader = Loader(train, 32, seed=0, collate_fn=Collate(device))
    for _ in range(10):
        for batch in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(probe(batch["vector"].float()), batch["label"])
            loss.backward()
            optimizer.step()
    for split in nra_writer.open(address).splits:
        batches = Loader(nra_writer.open(address, split=split), 256, shuffle=False, collate_fn=Collate(device))
        correct = 0
        for batch in batches:
            predicted = probe(batch["vector"].float()).argmax(1)
            correct += (predicted == batch["label"]).sum().item()
        print(f"{split} accuracy {correct / len(batches.data):.1%}")


def main() -> None:
    """Pack the photos under a throwaway encryption key, write their vectors to an archive, and train from that."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("--model", default="facebook/dinov2-small", help="an image model on the Hub")
    parser.add_argument("--size", type=int, default=224, help="the side of the images, in pixels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    os.environ["NRA_ENCRYPTION_KEY"] = secrets.token_hex(32)
    model = AutoModel.from_pretrained(options.model).to(options.device).eval()
    with tempfile.TemporaryDirectory() as folder:
        packed = Path(folder, "photos.enc.nra")
        nra_writer.pack(options.photos, packed)
        whole = nra_writer.open(packed)
        splits = {}
        for split in whole.splits:
            photos = nra_writer.open(packed, split=split, decode=True)
            splits[split] = embedded(photos, model, options)
        label_names = whole.features["label"]["names"]
        print(nra_writer.write(splits, Path(folder, "vectors.enc.nra"), label_names=label_names))
        with served(folder) as url:
            train_probe(f"{url}/vectors.enc.nra", options.device)


if __name__ == "__main__":
    main()
