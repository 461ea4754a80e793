"""Plain PyTorch on several ranks, from an archive of photos with labels.

torchrun --nproc-per-node 2 examples/frameworks/with_torchrun.py ADDRESS
"""

import os
import sys

import torch
from torch import distributed, nn

import nra_reader
from nra_reader.training import Collate, DataLoader


def main(address: str) -> None:
    """Train a linear classifier for two epochs, and count its hits on a held-out fifth of the photos after each."""
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    data = nra_reader.open(address, split="train", decode=True)
    train, held_out = data.random_split([0.8, 0.2], seed=0, stratify="label")
    collate = Collate(device, size=32)
    loader = DataLoader(train, batch_size=16, shuffle=True, collate_fn=collate)
    validation = DataLoader(held_out, batch_size=16, even_steps=False, collate_fn=collate)

    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, len(data.features["label"]["names"]))).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for epoch in range(2):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()

        # These count the wrong answers, and the right ones.
        hits = torch.zeros(2, device=device)
        with torch.no_grad():
            for batch in validation:
                hits += (network(batch["image"]).argmax(1) == batch["label"]).long().bincount(minlength=2)
        distributed.all_reduce(hits)
        if distributed.get_rank() == 0:
            print(f"epoch {epoch}: {hits[1]:.0f} right of {hits.sum():.0f}")


if __name__ == "__main__":
    distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main(sys.argv[1])
    distributed.destroy_process_group()
