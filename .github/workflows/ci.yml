name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The sample data belongs to others, so it is kept out of this repository. The secret is the address of a tar of it.
      - name: Fetch the sample data
        env:
          SAMPLE_DATA_URL: ${{ secrets.SAMPLE_DATA_URL }}
        run: |
          mkdir "$RUNNER_TEMP/data"
          curl --fail --silent --show-error --location "${SAMPLE_DATA_URL:?set the secret SAMPLE_DATA_URL}" \
            | tar --extract --directory "$RUNNER_TEMP/data"
          echo "NRA_SAMPLE_DATA=$RUNNER_TEMP/data" >> "$GITHUB_ENV"
      - run: .ci/run
