name: release

# Checks each push to main, then tags and releases each package whose version has no tag yet.
on:
  push:
    branches: [main]

permissions:
  contents: read

concurrency: release

jobs:
  checks:
    uses: ./.github/workflows/checks.yml

  release:
    needs: checks
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # With the tags.
      - uses: ./.github/actions/nox
        with:
          session: release
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          shopt -s nullglob
          for built in dist/*/; do
            tag=$(basename "$built")
            if gh release create "$tag" "$built"*.whl "$built"*.tar.gz --target "$GITHUB_SHA" \
              --latest=false --title "$tag" --notes-file "packages/${tag%-v*}/CHANGELOG.md"; then
              continue
            fi
            # GITHUB_TOKEN cannot tag a commit whose workflows differ from main's. The push that
            # changed them has queued its own run, which releases every version without a tag.
            git fetch --quiet origin main
            if git diff --quiet "$GITHUB_SHA" FETCH_HEAD -- .github/workflows; then
              exit 1
            fi
            echo "::notice::The workflows on main have changed, so its next run releases $tag."
          done
