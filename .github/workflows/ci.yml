name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      image: rust:1.95-bookworm
      # The pools of stock daemons live in namespaces of their own.
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt
      - run: apt-get update && apt-get install -y python3-venv
      - run: .ci/run
