"""The Transformers Trainer with its default settings and a stock collator, from an archive with the field `text`.

torchrun --nproc-per-node 2 examples/frameworks/with_stock_trainer.py ADDRESS MODEL
"""

import sys

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import nra_reader


def main(address: str, model_name: str) -> None:
    """Train a language model for the Trainer's three epochs."""
    model = AutoModelForCausalLM.from_pretrained(model_name)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    arguments = TrainingArguments("language-model", use_cpu=not torch.cuda.is_available())
    texts = nra_reader.open(address, transform=lambda sample: tokenizer(sample["text"], truncation=True))
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    Trainer(model, arguments, data_collator=collator, train_dataset=texts).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
