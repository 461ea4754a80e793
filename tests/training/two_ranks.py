"""What two real ranks see under each framework: two_ranks.py lightning|torchrun ADDRESS, in an empty folder.

Each rank writes the keys of its batches, by scenario, to RANK.json. Importing the frameworks takes most of the time,
so one pair of processes runs many scenarios.
"""

import contextlib
import gc
import io
import json
import sys
from itertools import islice
from pathlib import Path

# Collecting garbage would take a third of the time that the frameworks take to import.
gc.disable()

import torch  # noqa: E402

import nra_reader  # noqa: E402
from nra_reader.training import Collate, DataLoader, Loader  # noqa: E402

log = {}


def keys_of(samples):
    return [sample["__key__"] for sample in samples]


def imports_are_done():
    """Collect garbage again, but only among the objects that are made from here on."""
    gc.freeze()
    gc.enable()


def train_in_lockstep(address):
    """An epoch and seven steps of plain DistributedDataParallel. One rank has a worker, and the other none."""
    rank = torch.distributed.get_rank()
    data = nra_reader.open(address, split="train", decode=True)
    loader = Loader(data, 3, seed=11, collate_fn=Collate(size=4), num_workers=rank, multiprocessing_context="fork")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(48, 3))

    def step(batch):
        torch.nn.functional.cross_entropy(model(batch["image"].flatten(1)), batch["label"]).backward()
        return batch["__key__"]

    log["whole"] = [step(batch) for batch in loader]
    log["stopped"] = [step(batch) for batch in islice(loader, 7)]
    if rank == 0:
        torch.save(loader.state_dict(), "loader.pt")


def run_example(name, example, *arguments):
    """Logs the batches that it collates, and what it prints."""
    batches = log[name] = []

    class Recording(Collate):
        def __call__(self, samples):
            batches.append(keys_of(samples))
            return super().__call__(samples)

    example.Collate = Recording
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        example.main(*arguments)
    log[f"{name} printed"] = printed.getvalue()
    torch.distributed.barrier()


def under_lightning(address):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from examples.frameworks import with_lightning

    imports_are_done()
    data = nra_reader.open(address, split="train")
    # Made before there are any ranks.
    early = {kind: [kind(data, 8, shuffle=order, collate_fn=keys_of) for order in (True, False)] for kind in KINDS}

    class Recorder(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.name, self.layer = name, torch.nn.Linear(1, 1)

        def training_step(self, batch):
            log.setdefault(f"{self.name} {self.current_epoch}", []).append(batch)
            return self.layer(torch.ones(1)).sum()

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                log.setdefault(f"{self.name} validation {self.current_epoch}", []).append(batch)

        def predict_step(self, batch):
            return batch

        def predict_dataloader(self):
            return DataLoader(data, batch_size=1, collate_fn=keys_of, bucket_by="image")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet, **options)

    for kind, loaders in early.items():
        name = kind.__name__
        savers = [
            ModelCheckpoint(name, "{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(name, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
        ]
        trainer(callbacks=savers).fit(Recorder(name), *loaders)
        for saved in ("step=10", "step=14", "epoch=1"):
            loader = kind(data, 8, shuffle=True, collate_fn=keys_of, num_workers=int(saved == "step=10"))
            resumed = trainer(enable_checkpointing=False, limit_val_batches=0)
            resumed.fit(Recorder(f"{name} from {saved}"), loader, ckpt_path=f"{name}/{saved}.ckpt")
    log["predicted"] = trainer().predict(Recorder(""), DataLoader(data, 8, collate_fn=keys_of))
    log["predicted by a hook"] = trainer().predict(Recorder(""))
    run_example("lightning", with_lightning, address)
    run_example("lightning resumed", with_lightning, address, "checkpoints/step=4.ckpt")


def under_torchrun(address):
    from accelerate import Accelerator

    from examples.frameworks import with_accelerate, with_torchrun, with_transformers
    from tests.training import stock_trainers

    imports_are_done()
    accelerator = Accelerator(cpu=True)
    train_in_lockstep(address)
    data = nra_reader.open(address, split="train")

    def prepared(**options):
        return accelerator.prepare(DataLoader(data, 8, collate_fn=keys_of, **options))

    for name, options in {"workers": {"num_workers": 2}, "buckets": {"bucket_by": "image"}}.items():
        loader = prepared(shuffle=True, **options)
        log[f"accelerate {name}"] = [list(loader), list(loader), len(loader)]
    log["accelerate dropped"] = list(prepared(shuffle=True, drop_last=True))
    log["accelerate gathered"] = [key for batch in prepared() for key in accelerator.gather_for_metrics(batch)]
    skipping = accelerator.skip_first_batches(prepared(shuffle=True), 3)
    skipping.set_epoch(1)
    log["accelerate resumed"] = list(islice(skipping, 100))
    run_example("torchrun", with_torchrun, address)
    run_example("accelerate", with_accelerate, address)
    run_example("transformers", with_transformers, address)
    run_example("transformers resumed", with_transformers, address, "checkpoints/checkpoint-4")
    with_transformers.StreamingTrainer = with_transformers.Trainer
    run_example("plain trainer", with_transformers, address)
    stock_trainers.run(address.rpartition("/")[0], log)


KINDS = (Loader, DataLoader)
if __name__ == "__main__":
    {"lightning": under_lightning, "torchrun": under_torchrun}[sys.argv[1]](sys.argv[2])
    Path(f"{torch.distributed.get_rank()}.json").write_text(json.dumps(log))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
