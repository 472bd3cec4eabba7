# A sample Prometheus config. nfmend listens on loopback until `listen` says otherwise.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yaml

scrape_configs:
  # The alerts expect this job name.
  - job_name: nfmend
    static_configs:
      - targets: ["127.0.0.1:10293"]
