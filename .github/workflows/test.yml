name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ubuntu:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: cargo build --locked
      - name: Doctor, with user namespaces restricted as Ubuntu ships them
        run: target/debug/ralph-box doctor
      - name: Allow user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: cargo test --locked --no-fail-fast
      - name: Doctor, with trials of git, zsh, Node, mktemp and both agents
        if: ${{ !cancelled() }}
        run: |
          npm install --global @anthropic-ai/claude-code @openai/codex
          cargo run --locked -- doctor --json | tee doctor.json
          jq --exit-status '.ok and (.tools | length > 0 and all(.works))' doctor.json
