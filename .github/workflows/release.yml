# For a tag such as v0.2.0: builds the binary and the wheel on four kinds of machine, tries each there,
# and attaches them to a draft release. Started by hand, it only builds and tries them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest Ubuntu, as a program needs the glibc that it was built with.
          - { runner: ubuntu-22.04, name: linux-x86_64 }
          - { runner: ubuntu-22.04-arm, name: linux-aarch64 }
          - { runner: macos-15-intel, name: macos-x86_64 }
          - { runner: macos-15, name: macos-aarch64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      MACOSX_DEPLOYMENT_TARGET: "11.0"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build
        env:
          NAME: shardwise-${{ matrix.name }}
        run: |
          rustup toolchain install stable --profile minimal
          rustup default stable
          pip install 'maturin>=1.9.4,<2'
          cargo build --release --locked
          maturin build --release --out dist
          mkdir "$NAME"
          cp target/release/shardwise README.md CHANGELOG.md LICENSE-* crates/data/assets/LICENSE-* "$NAME"
          cp -r docs "$NAME"
          strip "$NAME/shardwise"
          tar -czf "dist/$NAME.tar.gz" "$NAME"
      - name: Try both, outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          tar -xzf "$GITHUB_WORKSPACE"/dist/*.tar.gz --strip-components 1
          pip install "$GITHUB_WORKSPACE"/dist/*.whl
          [ "$GITHUB_REF_TYPE" != tag ] || [ "$(./shardwise --version)" = "shardwise ${GITHUB_REF_NAME#v}" ]
          ./shardwise check --device cpu
          for command in ./shardwise 'python -m shardwise'; do
            $command train --epochs 1 --workers 2 --json |
              python -c "import json, sys; sys.exit(json.load(sys.stdin)['val_accuracy'] < 0.75)"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.tar.gz *.whl >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." -- *
