# yaml-language-server: $schema=manifest.schema.json
name: preprocessed
description: Sixteen Pokemon pictures and captions as the tensors that a ViT and GPT-2 captioning model takes.
# Made from the Pokemon pairs, whose terms it shares, so this manifest does not allow a public repo.
license: CC BY-NC-SA 4.0; the pictures belong to their owners.
credit: Made from svjack/pokemon-blip-captions-en-zh. The captions were written by the BLIP model.

source:
  path: hf://datasets/svjack/pokemon-blip-captions-en-zh
  fields: [image, en_text]
  first_rows: 16

normalize:
  tensors:
    tokenizer: openai-community/gpt2
    caption: en_text
    max_length: 64
    # As the image processor of google/vit-base-patch16-224.
    size: 224
    mean: [0.5, 0.5, 0.5]
    std: [0.5, 0.5, 0.5]

expect:
  samples: 16
  fields: [pixel_values, input_captions, labels, attention_masks, NOCUDA_total_tokens]

schedule:
  cron: "0 4 * * 0"
