"""The Transformers Trainer, from an archive of photos with labels. Give a checkpoint's folder too, to resume.

torchrun --nproc-per-node 2 examples/frameworks/with_transformers.py ADDRESS [CHECKPOINT]
"""

import sys
from typing import Any

import torch
from transformers import EvalPrediction, Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

import nra_reader
from nra_reader.training import Collate, DataLoader


class StreamingTrainer(Trainer):
    """The plain Trainer reads an archive too. This one reads ahead, and repeats no sample to fill its last step."""

    def get_train_dataloader(self) -> Any:
        size, seed = self.args.train_batch_size, self.args.seed
        loader = DataLoader(self.train_dataset, size, shuffle=True, seed=seed, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a batch under the names that the model's arguments have."""
    batch = Collate(size=32)(samples)
    return {"pixel_values": batch["image"], "labels": batch["label"]}


def count_hits(result: EvalPrediction) -> dict[str, int]:
    return {"right": int((result.predictions.argmax(1) == result.label_ids).sum()), "samples": len(result.label_ids)}


def main(address: str, checkpoint: str | None = None) -> None:
    """Train a tiny vision transformer for two epochs, and count its hits on a held-out fifth of the photos."""
    data = nra_reader.open(address, split="train", decode=True)
    train, held_out = data.random_split([0.8, 0.2], seed=0, stratify="label")
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "image_size": 32}
    model = ViTForImageClassification(ViTConfig(**sizes, id2label=dict(enumerate(data.features["label"]["names"]))))
    arguments = TrainingArguments(
        "checkpoints",
        num_train_epochs=2,
        per_device_train_batch_size=16,
        save_steps=4,
        remove_unused_columns=False,  # Or `image` would be dropped before `collate` sees it.
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = StreamingTrainer(model, arguments, collate, train, held_out, compute_metrics=count_hits)
    trainer.train(checkpoint)
    metrics = trainer.evaluate()
    trainer.accelerator.print(f"{metrics['eval_right']} right of {metrics['eval_samples']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
