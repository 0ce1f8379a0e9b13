# Scrapes the servers and the agent of deploy/compose.yml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

# Beyond loopback, a server's /metrics needs a token.
scrape_configs:
  - job_name: deltafan-center
    authorization: { credentials_file: /run/deltafan/viewer.token }
    static_configs:
      - targets: ["center:7400"]
  - job_name: deltafan-relay
    authorization: { credentials_file: /run/deltafan/viewer.token }
    static_configs:
      - targets: ["relay-eu:7410", "relay-us:7410", "relay-site:7410"]
  - job_name: deltafan-agent
    static_configs:
      - targets: ["agent:7420"]
