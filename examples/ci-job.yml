# A GitHub Actions job, on a runner whose image has egress and whose user may use sudo.
name: build
on: pull_request
permissions:
  contents: read
jobs:
  build:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
        with:
          # The build could read a token that is left in .git/config.
          persist-credentials: false
      - name: Build, with reads from GitHub and the mirrors only
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: >-
          egress run --repo "$GITHUB_REPOSITORY" --read @github --read '*.pkg.example.com'
          --fail-on-denial --summary "$GITHUB_STEP_SUMMARY" -- ./build.sh
