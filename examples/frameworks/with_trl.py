"""TRL's SFTTrainer, from an archive of chats with the field `messages`.

torchrun --nproc-per-node 2 examples/frameworks/with_trl.py ADDRESS MODEL
"""

import math
import sys

import torch
from trl import SFTConfig, SFTTrainer

import nra_reader


def main(address: str, model_name: str) -> None:
    """Fine-tune a model for one epoch."""
    has_gpu = torch.cuda.is_available()
    arguments = SFTConfig("chat-model", use_cpu=not has_gpu, bf16=has_gpu)
    chats = nra_reader.open(address)
    samples_a_step = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    arguments.max_steps = math.ceil(len(chats) / samples_a_step)
    SFTTrainer(model_name, arguments, train_dataset=chats.to_datasets(endless=True)).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
