global:
  scrape_interval: 5s

scrape_configs:
  - job_name: cnnreg
    static_configs:
      - targets: ["service:9464"]
