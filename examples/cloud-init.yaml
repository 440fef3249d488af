#cloud-config
# A CI node whose image holds the .deb, and a runner.service that is not enabled.
write_files:
  - path: /etc/egress/egress.toml
    content: |
      [http]
      read = ["@github", "@containers", "@mirrors"]
      write = ["ci.example.com"]    # where the runner gets its jobs

      [presets]
      mirrors = ["*.pkg.example.com"]
  - path: /etc/systemd/system/runner.service.d/trust.conf
    content: |
      [Service]
      EnvironmentFile=/etc/runner.env
runcmd:
  # cloud-init would otherwise go on after a failure, and start the runner unconfined.
  - set -e
  - dpkg -i /opt/egress.deb
  - egress setup
  - egress start
  - egress attach ci --unit runner.service
  - egress env ci --format systemd > /etc/runner.env
  - egress verify ci
  - systemctl enable --now runner.service
