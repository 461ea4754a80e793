# yaml-language-server: $schema=manifest.schema.json
name: minds14
description: 563 spoken banking requests in American English, as 8 kHz mu-law WAV, with transcriptions and 14 intents.
license: CC BY 4.0
credit: MInDS-14, by Gerz and others (PolyAI, 2021).

source:
  path: hf://datasets/PolyAI/minds14
  # Builds follow the main branch. To stay at one commit:
  # revision: 40ce77cb32a384e4d50a568e1ec39ac804019d33
  config: en-US
  label: intent_class

# The clips keep their bytes. For a model that takes 16 kHz:
# normalize:
#   audio: {rate: 16000, channels: 1, format: flac}

expect:
  samples: 563
  fields: [audio, transcription, intent_class]
  labels: 14

schedule:
  cron: "30 3 * * 0"
