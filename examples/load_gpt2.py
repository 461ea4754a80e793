"""Load GPT-2 from its archive into `transformers`, without writing its files to disk.

nra-pipeline build gpt2-weights
python examples/load_gpt2.py published/gpt2-weights.enc.nra --compare openai-community/gpt2
"""

import argparse
import json
import sys

import torch
from tokenizers import Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

import nra_writer


def load(address: str) -> tuple[GPT2LMHeadModel, Tokenizer]:
    """Return the model and its tokenizer, made from the files and tensors in the archive."""
    with nra_writer.open(address) as archive:
        config = GPT2Config.from_dict(json.loads(archive.read_file("config.json")))
        tokenizer = Tokenizer.from_buffer(archive.read_file("tokenizer.json"))
        weights = archive.tensors.to_torch()
    return GPT2LMHeadModel.from_pretrained(None, config=config, state_dict=weights), tokenizer


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    """Load the model and continue a prompt. With --compare, exit with an error unless its logits equal another's."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", help="a path, a URL or an hf:// address")
    parser.add_argument("--prompt", default="The best way to store a dataset is")
    parser.add_argument("--compare", metavar="MODEL", help="a Hub model or a folder whose logits must be the same")
    options = parser.parse_args(arguments)
    try:
        model, tokenizer = load(options.archive)
    except (nra_writer.NraError, KeyError) as error:
        sys.exit(error.args[0])

    prompt = torch.tensor([tokenizer.encode(options.prompt).ids])
    text = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
    print(tokenizer.decode(text[0].tolist()))
    if options.compare:
        ours = model(prompt).logits
        theirs = GPT2LMHeadModel.from_pretrained(options.compare)(prompt).logits
        if not torch.equal(ours, theirs):
            sys.exit(f"The logits differ from those of {options.compare}, by up to {(ours - theirs).abs().max():g}.")
        print(f"All {ours.numel():,} logits equal those of {options.compare}.")


if __name__ == "__main__":
    main()
