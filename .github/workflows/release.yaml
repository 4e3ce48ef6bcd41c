# A tag such as v0.1.0 publishes the image and the chart to this repository owner's ghcr.io, and
# attaches the wheels and the chart to a GitHub release.
name: release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

defaults:
  run: {shell: bash}

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - name: Check that the tag names the version
        run: |
          for project in pyproject.toml sdk/pyproject.toml; do
            grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" "$project"
          done
          for field in version appVersion; do
            grep --fixed-strings --line-regexp "$field: ${GITHUB_REF_NAME#v}" charts/laststep/Chart.yaml
          done
      - run: pip install --require-hashes --only-binary=':all:' --requirement requirements/build.txt
      - run: pip wheel --no-index --no-deps --no-build-isolation --wheel-dir dist . ./sdk
      - uses: actions/upload-artifact@v4
        with: {name: wheels, path: dist, if-no-files-found: error}

  publish:
    needs: [test, wheels]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {name: wheels, path: dist}
      - uses: docker/setup-qemu-action@v3
        with: {platforms: arm64}
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4
      - name: Log in to the registry
        run: |
          # A registry takes only lowercase names.
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - name: Publish the image
        run: |
          docker buildx build --platform linux/amd64,linux/arm64 --push \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --tag "$REGISTRY/laststep:${GITHUB_REF_NAME#v}" .
      - name: Publish the chart, with that image as its default
        run: |
          sed --in-place "s|^  repository: laststep$|  repository: $REGISTRY/laststep|" charts/laststep/values.yaml
          helm package charts/laststep --destination dist
          helm template dist/laststep-*.tgz | grep --fixed-strings "$REGISTRY/laststep:${GITHUB_REF_NAME#v}"
          helm push dist/laststep-*.tgz "oci://$REGISTRY/charts"
      - name: Publish the wheels
        run: gh release create "$GITHUB_REF_NAME" dist/* crds/*.yaml --verify-tag --generate-notes
