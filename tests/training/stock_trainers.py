"""The stock Trainer and TRL on each of two ranks. `two_ranks.py` calls this, since it has imported the frameworks."""

import math
from unittest import mock

import nra_reader
import nra_writer
from tests.support.models import DIGITS, save_model

# No step's size divides the chats, and the Trainer's 16 samples a step divide the rest.
CHATS = 45
TEXTS = 32


def spelled(number):
    return " ".join(DIGITS[int(digit)] for digit in str(number))


def write_inputs(site, folder):
    """Write a tiny model and encrypted archives. Each sample spells its own number, and so their lengths differ."""
    save_model(folder=folder / "model")
    chats = ([{"role": "user", "content": "end"}, {"role": "assistant", "content": spelled(n)}] for n in range(CHATS))
    nra_writer.write(({"messages": messages} for messages in chats), site / "chats.nra")
    nra_writer.write(({"text": spelled(number)} for number in range(TEXTS)), site / "texts.nra")
    rows = ({"input_ids": [4 + int(digit) for digit in f"{number:02}"], "note": "unused"} for number in range(TEXTS))
    nra_writer.write(rows, site / "tokens.nra")


def run(site, log):
    """Log the numbers of the samples in each batch that a model is trained on, by scenario."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer
    from transformers import TrainingArguments as Arguments
    from trl import SFTConfig, SFTTrainer

    from examples.frameworks import with_stock_trainer, with_trl

    training_step = Trainer.training_step

    def recorded(name):
        def step(trainer, model, inputs, *more):
            digits = [[str(token - 4) for token in row if token >= 4] for row in inputs["input_ids"].tolist()]
            log.setdefault(name, []).append([int("".join(row)) for row in digits])
            return training_step(trainer, model, inputs, *more)

        return mock.patch.object(Trainer, "training_step", step)

    with recorded("stock trainer"):
        with_stock_trainer.main(f"{site}/texts.nra", "model")
    with recorded("stock trainer on stored tokens"):
        tokenizer = AutoTokenizer.from_pretrained("model", pad_token="end")
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        model = AutoModelForCausalLM.from_pretrained("model")
        Trainer(model, Arguments("out", use_cpu=True), collator, nra_reader.open(f"{site}/tokens.nra")).train()
    with recorded("trl"):
        with_trl.main(f"{site}/chats.nra", "model")
    with recorded("trl with accumulation"):
        # One rank's share ends with a step, and the other's has one sample more.
        chats = nra_reader.open(f"{site}/chats.nra").select(range(33))
        arguments = SFTConfig("out", use_cpu=True, bf16=False, max_steps=3, gradient_accumulation_steps=2)
        trainer = SFTTrainer("model", arguments, train_dataset=chats.to_datasets(endless=True))
        trainer.train()
        log["trl evaluation"] = trainer.evaluate(chats.to_datasets(shuffle=False))["eval_loss"]
    with recorded("trl for two epochs"):
        steps = 2 * math.ceil(CHATS / 16)
        arguments = SFTConfig("out", use_cpu=True, bf16=False, max_steps=steps, shuffle_dataset=True)
        SFTTrainer("model", arguments, train_dataset=nra_reader.open(f"{site}/chats.nra").to_datasets()).train()
