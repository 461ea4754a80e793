# yaml-language-server: $schema=manifest.schema.json
name: food101
description: 101,000 photos of 101 dishes, in the official training and validation splits.
# The photos belong to the users of Foodspotting. Any use beyond scientific fair use needs their consent,
# so this manifest does not allow a public repo.
license: Scientific fair use only; the photos belong to Foodspotting's users.
credit: Food-101, by Bossard, Guillaumin and Van Gool (ETH Zurich, 2014). Photos by the users of Foodspotting.

source:
  path: hf://datasets/ethz/food101
  # Builds follow the main branch. To stay at one commit:
  # revision: 83488de741c1bd1ce27aa6a2b33e19c7bdf92ca9
  label: label

archive:
  name: food-101

expect:
  samples: 101000
  splits: {train: 75750, validation: 25250}
  fields: [image, label]
  labels: 101

schedule:
  cron: "0 3 * * 0"
