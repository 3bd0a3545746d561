global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: amqp-gate     # the alerts and the dashboard rely on this name
    static_configs:
      - targets: ["gate:9673"]
