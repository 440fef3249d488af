name: ci
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true
jobs:
  check:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: check
            run: .ci/run
          - name: upgrade
            run: cargo xtask upgrade
          - name: arm64
            run: cargo xtask image --arch arm64 --debug && cargo xtask vm --arch arm64
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The tests expect Debian 12, and make namespaces and cgroups on the runner's own kernel.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --cgroupns=host
      volumes:
        # The lab overlays its files, which cannot be done on the container's own overlay.
        - /mnt/lab:/var/tmp
        - /sys/fs/cgroup:/sys/fs/cgroup
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The upgrade starts from an old commit.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: ${{ matrix.run }}
