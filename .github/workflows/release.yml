name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - name: Allow user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Test the static binary
        run: RALPH_BOX_BIN=$(scripts/build-static) scripts/test
      - run: scripts/test-install

  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: sudo apt-get update && sudo apt-get install -y gcc-aarch64-linux-gnu
      - name: Build every file of the release
        run: |
          site=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY
          scripts/release "$(git log -1 --format='%an <%ae>')" "$site" "$site/releases/download/$GITHUB_REF_NAME"
      - name: The tag is the version
        run: test -f "target/release-archive/ralph-box-${GITHUB_REF_NAME#v}-x86_64-linux.tar.gz"
      - name: The package gives full isolation on Ubuntu as it ships
        run: sudo apt-get install -y ./target/release-archive/*_amd64.deb && ralph-box doctor --isolation full
      - uses: actions/upload-artifact@v4
        with:
          path: target/release-archive/*

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes ralph-box* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
