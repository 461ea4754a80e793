"""Lightning, from an archive of photos with labels: on every GPU, or on two CPU ranks. Give a checkpoint to resume.

python examples/frameworks/with_lightning.py ADDRESS [CHECKPOINT]
"""

import sys
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import nra_reader
from nra_reader.training import Collate, DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, classes))

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.network(batch["image"]), batch["label"])

    def validation_step(self, batch: dict[str, Any]) -> None:
        hits = (self.network(batch["image"]).argmax(1) == batch["label"]).float()
        self.log_dict({"right": hits.sum(), "samples": float(len(hits))}, reduce_fx="sum", sync_dist=True, batch_size=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main(address: str, checkpoint: str | None = None) -> None:
    """Train a linear classifier for two epochs, and count its hits on a held-out fifth of the photos."""
    data = nra_reader.open(address, split="train", decode=True)
    train, held_out = data.random_split([0.8, 0.2], seed=0, stratify="label")
    loader = DataLoader(train, batch_size=16, shuffle=True, collate_fn=Collate(size=32))
    validation = DataLoader(held_out, batch_size=16, collate_fn=Collate(size=32))

    saver = ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=4)
    devices = torch.cuda.device_count() or 2
    trainer = lightning.Trainer(max_epochs=2, devices=devices, strategy="ddp", callbacks=saver, logger=False)
    model = Classifier(len(data.features["label"]["names"]))
    trainer.fit(model, loader, validation, ckpt_path=checkpoint)
    (metrics,) = trainer.validate(model, validation, verbose=False)
    trainer.print(f"{metrics['right']:.0f} right of {metrics['samples']:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
