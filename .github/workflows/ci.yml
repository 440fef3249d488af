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
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
