"""Train a small image classifier straight from an archive.

    python examples/train_classifier.py https://HOST/photos.enc.nra --device cuda --workers 8
    python examples/train_classifier.py photos/

Given a folder of class folders, it packs them under a throwaway key and reads that archive over loopback HTTP.
With --checkpoint, a run that was stopped goes on from the last batch saved.
"""

import argparse
import asyncio
import os
import random
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from aiohttp import web
from PIL import ImageOps
from torch import nn

import nra_writer
from nra_writer.training import Collate, Loader


def mirror_at_random(sample: dict[str, Any]) -> dict[str, Any]:
    """Return the sample with its image mirrored half of the time."""
    if random.random() < 0.5:
        return {**sample, "image": ImageOps.mirror(sample["image"])}
    return sample


def small_network(classes: int) -> nn.Module:
    """Return four convolutions that each halve the image, followed by one linear layer."""
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))


def train(address: str, options: argparse.Namespace) -> None:
    """Train on an archive, from the checkpoint if there is one, and print the loss and accuracy after each epoch."""
    with nra_writer.open(address) as whole:
        splits = whole.splits
        features = whole.features
    if "image" not in features or "names" not in features.get("label", {}):
        sys.exit(f"This example needs an image and a class label in each sample. The fields are {list(features)}.")
    held_out = next((split for split in ("validation", "test") if split in splits), None)
    training_split = "train" if splits else None
    data = nra_writer.open(address, split=training_split, decode=True, transform=mirror_at_random)
    batching = {"collate_fn": Collate(options.device, size=options.size), "num_workers": options.workers}
    loader = Loader(data, options.batch_size, seed=0, **batching)
    validation = None
    if held_out:
        validation = Loader(nra_writer.open(address, split=held_out, decode=True), 64, shuffle=False, **batching)

    torch.manual_seed(0)
    model = small_network(len(features["label"]["names"])).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location=options.device)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        print(f"Resuming epoch {loader.epoch + 1} with {loader.batches_left} of {len(loader)} batches left")

    for epoch in range(loader.epoch, options.epochs):
        model.train()
        started = time.perf_counter()
        losses = torch.zeros((), device=options.device)
        seen = 0
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses += loss.detach() * len(batch["label"])
            seen += len(batch["label"])
            if loader.batches_left and loader.batches_left % options.save_every == 0:
                save(parts, options.checkpoint)
        save(parts, options.checkpoint)
        rate = seen / (time.perf_counter() - started)
        report = f"epoch {epoch + 1}: loss {losses.item() / seen:.3f}, {rate:.0f} photos/s"
        if validation:
            report += f", {held_out} accuracy {accuracy(model, validation):.1%}"
        print(report)


@torch.no_grad()
def accuracy(model: nn.Module, loader: Loader) -> float:
    """Return the share of the loader's samples whose label the model predicts."""
    model.eval()
    correct = 0
    for batch in loader:
        predicted = model(batch["image"]).argmax(1)
        correct += (predicted == batch["label"]).sum().item()
    return correct / len(loader.data)


def save(parts: dict[str, Any], path: Path | None) -> None:
    """Save the parts' states, if there is a path. They go into one file, renamed into place, so they always agree."""
    if path:
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.partial")
        os.replace(f"{path}.partial", path)


@contextmanager
def packed_and_served(photos: str) -> Iterator[str]:
    """Pack a folder of photos into a temporary archive under a throwaway encryption key, and give its loopback URL."""
    os.environ["NRA_ENCRYPTION_KEY"] = secrets.token_hex(32)
    with tempfile.TemporaryDirectory() as folder:
        nra_writer.pack([photos], Path(folder, "photos.enc.nra"))
        with served(folder) as url:
            yield f"{url}/photos.enc.nra"


@contextmanager
def served(folder: str) -> Iterator[str]:
    """Serve a folder over loopback HTTP from another thread, and give its URL."""
    application = web.Application()
    application.router.add_static("/", folder)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(application)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()


def main(arguments: list[str] | None = None) -> None:
    """Train on the archive that the command line names. A folder of photos is packed and served first."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="an archive's path, URL or hf:// address, or a folder of photos")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=64, help="the side of the images, in pixels")
    parser.add_argument("--workers", type=int, default=0, help="processes that decode")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to and resume from")
    parser.add_argument("--save-every", type=int, default=100, metavar="BATCHES")
    options = parser.parse_args(arguments)
    is_folder = os.path.isdir(options.source)
    if is_folder and options.checkpoint:
        parser.error("a folder is packed anew for each run, so --checkpoint needs an archive: see `nra-pipeline pack`")
    source = packed_and_served(options.source) if is_folder else nullcontext(options.source)
    try:
        with source as address:
            train(address, options)
    except nra_writer.NraError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
