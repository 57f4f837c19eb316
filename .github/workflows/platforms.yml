name: Windows and macOS

on:
  schedule:
    - cron: "23 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  platform:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements.lock
      - run: pip install --constraint requirements.lock '.[dev]'
      - run: ocannlc check fixtures --junit junit-fixtures.xml
      - name: Pipe a model through the passes
        run: |
          ocannlc frontend fixtures/lenet/model.py | ocannlc shapes | ocannlc lower | ocannlc schedule |
            ocannlc codegen | ocannlc bench
      # Without the checkout's package, whose folders are symbolic links. The other tests need Linux's tools.
      - name: Test the installed package
        run: |
          rm -r ocannlc
          pytest -q tests/nn tests/passes/test_random_programs.py tests/passes/grad/test_gradients.py --junitxml junit-tests.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: junit-${{ matrix.system }}
          path: junit-*.xml
