name: CI

on:
  push:
  pull_request:
  # Builds a release too, and publishes nothing.
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      # The tests are written for Debian 12's tools, and naming writers takes the host's PIDs.
      - name: Run .ci/run on Debian
        run: >
          docker run --rm --privileged --pid=host --volume "$PWD:/src" --workdir /src
          buildpack-deps:bookworm sh -ec 'git config --global safe.directory /src; .ci/run'

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - name: Check the dependencies against RustSec
        run: |
          . scripts/install-lib
          need_rust
          need_cargo_deny
          cargo-deny --locked check advisories

  build:
    if: startsWith(github.ref, 'refs/tags/v') || github.event_name == 'workflow_dispatch'
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - run: >-
          scripts/release --repository "ghcr.io/${GITHUB_REPOSITORY,,}"
          --runbooks "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_SHA/dashboards/runbooks.md"
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.architecture }}
          path: target/dist
          if-no-files-found: error

  publish:
    if: github.event_name == 'push' && startsWith(github.ref, 'refs/tags/v')
    needs: [test, advisories, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
      # The signing certificate is issued to this workflow, so there is no key to keep.
      id-token: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v7
        with: {path: target/dist}
      - uses: sigstore/cosign-installer@v4.0.0
      # buildah, cosign and helm all read Docker's login.
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - run: scripts/publish "${GITHUB_REF_NAME#v}" "ghcr.io/${GITHUB_REPOSITORY,,}" target/dist/{amd64,arm64}
