# yaml-language-server: $schema=manifest.schema.json
name: wikitext
description: The lines of WikiText-2's raw training split that are not blank.
license: CC BY-SA 3.0 and GFDL
credit: WikiText, by Merity, Xiong, Bradbury and Socher (Salesforce, 2016). Text by the editors of Wikipedia.

source:
  path: hf://datasets/Salesforce/wikitext
  # Builds follow the main branch. To stay at one commit:
  # revision: b08601e04326c79dfdd32d625aee71d232d685c3
  config: wikitext-2-raw-v1
  splits: [train]

normalize:
  text:
    drop_blank: true

expect:
  # The count in NRA's benchmark set. It has not been confirmed against the Hub's copy.
  samples: 23767
  fields: [text]

schedule:
  cron: "10 3 * * 0"
