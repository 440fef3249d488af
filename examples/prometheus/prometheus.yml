# Scrapes a fleet. Each node has `listen = "ITS_ADDRESS:9464"` under [metrics], where only
# Prometheus can reach it: the endpoint has no authentication.
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: egress
    # Nodes are short-lived, so whatever makes them keeps this list, and scrapes come often.
    scrape_interval: 15s
    file_sd_configs:
      - files: [nodes.json]
