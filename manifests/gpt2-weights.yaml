# yaml-language-server: $schema=manifest.schema.json
name: gpt2-weights
description: GPT-2's 124 million weights in safetensors, with its config and tokenizer.
license: MIT
credit: OpenAI (Radford, Wu, Child, Luan, Amodei and Sutskever, 2019).

source:
  # The repo has the same weights in other formats too. Those are left out.
  path: hf://openai-community/gpt2
  kind: model

expect:
  tensors: 160

schedule:
  cron: "40 3 * * 0"
