# This workflow has never run. Each step that builds or tests is a make target, which has: see CONTRIBUTING.md.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  TAG: ${{ github.ref_name }}
  REGISTRY: ghcr.io/${{ github.repository_owner }}
  DOWNLOADS: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: make dist
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: make lint e2e
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  image:
    needs: test
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update && sudo apt-get install --yes buildah
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: make publish-image

  publish:
    needs: image
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      id-token: write # cosign signs as this workflow, so there is no key to keep
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      # buildah, Helm, cosign and syft all read Docker's login.
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: make publish sign
      - run: gh release create "$TAG" dist/* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
