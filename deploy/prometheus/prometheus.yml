# For the compose stack. Elsewhere, scrape every worker's port 9464 and load alerts.yml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: streamlogit
    dns_sd_configs:
      - names: [detector, challenger]
        type: A
        port: 9464
        refresh_interval: 10s
