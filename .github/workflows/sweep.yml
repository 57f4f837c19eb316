name: Sweep

on:
  schedule:
    - cron: "41 2 * * *"
  workflow_dispatch:
    inputs:
      baseline:
        description: The commit to compare with. To accept a slowdown, name one that has it.
        required: false

permissions:
  contents: read
  actions: read

concurrency:
  group: sweep

jobs:
  sweep:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements.lock
      - name: Install an OpenCL driver for the CPU
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq -y --no-install-recommends pocl-opencl-icd
      # Runners differ from day to day, so the baseline is built on this one. A slowdown stays red until it is fixed.
      - name: Sweep the commit of the last green run
        env:
          GH_TOKEN: ${{ github.token }}
          BASELINE: ${{ inputs.baseline }}
        run: |
          green=$(gh run list --workflow sweep.yml --branch "$GITHUB_REF_NAME" --status success --limit 1 --json headSha --jq '.[].headSha')
          scripts/sweep.sh --commit "${BASELINE:-${green:-HEAD^}}" --out build/baseline || [ -s build/baseline/rows.jsonl ]
      - run: scripts/sweep.sh --commit "$GITHUB_SHA" --out build/sweep --baseline build/baseline/rows.jsonl --history build/baseline/rows.jsonl
      - name: Show the tables
        if: always() && hashFiles('build/sweep/table.tsv') != ''
        run: |
          for table in build/sweep/*.tsv; do
            sed -e 's/|/\\|/g; s/\t/ | /g; s/.*/| & |/' -e '1a |---|---|---|---|---|---|---|' "$table"
            echo
          done >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: sweep
          path: |
            build/sweep
            !build/sweep/cells/**/*.ocir
