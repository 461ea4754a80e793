"""accelerate, from an archive of photos with labels.

accelerate launch examples/frameworks/with_accelerate.py ADDRESS
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn

import nra_reader
from nra_reader.training import Collate, DataLoader


def main(address: str) -> None:
    """Train a linear classifier for two epochs, and count its hits on a held-out fifth of the photos after each."""
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    data = nra_reader.open(address, split="train", decode=True)
    train, held_out = data.random_split([0.8, 0.2], seed=0, stratify="label")
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, len(data.features["label"]["names"])))
    model, optimizer, loader, validation = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-4),
        DataLoader(train, batch_size=16, shuffle=True, collate_fn=Collate(size=32)),
        DataLoader(held_out, batch_size=16, collate_fn=Collate(size=32)),
    )
    for epoch in range(2):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()

        hits = []
        with torch.no_grad():
            for batch in validation:
                hits += accelerator.gather_for_metrics(model(batch["image"]).argmax(1) == batch["label"]).tolist()
        accelerator.print(f"epoch {epoch}: {sum(hits)} right of {len(hits)}")


if __name__ == "__main__":
    main(sys.argv[1])
