global:
  scrape_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: cnnreg
    static_configs:
      - targets: ["service:9464"]
