# yaml-language-server: $schema=manifest.schema.json
name: pokemon
description: 833 pictures of Pokemon, with captions by the BLIP model in English and Chinese.
# For non-commercial use only. The dataset that this one derives from was taken down after a copyright notice,
# so this manifest does not allow a public repo.
license: CC BY-NC-SA 4.0; the pictures belong to their owners.
credit: svjack/pokemon-blip-captions-en-zh. The captions were written by the BLIP model.

source:
  path: hf://datasets/svjack/pokemon-blip-captions-en-zh
  # Builds follow the main branch. To stay at one commit:
  # revision: 4b2859096f19a75f613a7a63183a9fadaa48ba3f

expect:
  samples: 833
  fields: [image, en_text, zh_text]

schedule:
  cron: "20 3 * * 0"
