name: tests
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        qt: [pyqt6]
        include:
          - { os: ubuntu-latest, qt: pyside6 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: pyvista/setup-headless-display-action@v4
        with:
          qt: true
      - run: python -m pip install --prefer-binary ".[dev]" "napari[${{ matrix.qt }}]"
      - run: npe2 validate napari-srma
      - run: python -m pytest
