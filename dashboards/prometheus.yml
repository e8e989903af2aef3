global:
  # Pools drain and refill within seconds, so the usual minute would miss it.
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: simmer
    static_configs:
      - targets: ["127.0.0.1:8787"]
    # A gateway that listens beyond loopback wants an admin key:
    # scheme: https
    # authorization:
    #   credentials_file: /etc/prometheus/simmer.key
