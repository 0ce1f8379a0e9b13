# A center, two relays, a site's relay below them, an agent, Prometheus and Grafana on one machine. See docs/operations/deployment.md.
# The servers speak plain HTTP here, so every port is published on loopback alone.
name: deltafan

x-deltafan: &deltafan
  image: deltafan
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-relay: &relay
  <<: *deltafan
  restart: unless-stopped
  stop_grace_period: 15s
  depends_on:
    keys: { condition: service_completed_successfully }
  ulimits:
    nofile: 262144
  healthcheck:
    test: [CMD, curl, -fsS, "http://127.0.0.1:7410/readyz"]
    interval: 5s

services:
  # Makes the keys once, and gives the relays their token without showing them the keys.
  keys:
    <<: *deltafan
    build: { context: .., dockerfile: deploy/Dockerfile }
    pull_policy: build
    command:
      - sh
      - -ec
      - |
        test -e /etc/deltafan/keys/relay.token || deltafan init --keys /etc/deltafan/keys
        cp /etc/deltafan/keys/relay.token /etc/deltafan/join/relay.token
    volumes: ["keys:/etc/deltafan/keys", "join:/etc/deltafan/join"]

  center:
    <<: *deltafan
    restart: unless-stopped
    stop_grace_period: 15s
    depends_on:
      keys: { condition: service_completed_successfully }
    command:
      - deltafan-center
      - --data=/var/lib/deltafan
      - --keys=/etc/deltafan/keys
      - --http=0.0.0.0:7400
      - --quic=0.0.0.0:7401
      - --behind-proxy
    volumes: ["center:/var/lib/deltafan", "keys:/etc/deltafan/keys:ro"]
    # For relays on other machines, also publish the link: "7401:7401/udp" and "7401:7401/tcp".
    ports: ["127.0.0.1:7400:7400"]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:7400/readyz"]
      interval: 5s

  relay-eu:
    <<: *relay
    command:
      - deltafan-relay
      - --name=relay-eu
      - --region=eu
      - --quic=0.0.0.0:7401
      - --data=/var/lib/deltafan
      - --center=center:7401
      - --token-file=/etc/deltafan/join/relay.token
      - --listen=0.0.0.0:7410
      - --behind-proxy
    volumes: ["relay-eu:/var/lib/deltafan", "join:/etc/deltafan/join:ro"]
    ports: ["127.0.0.1:7410:7410"]

  relay-us:
    <<: *relay
    command:
      - deltafan-relay
      - --name=relay-us
      - --region=us
      - --quic=0.0.0.0:7401
      - --data=/var/lib/deltafan
      - --center=center:7401
      - --token-file=/etc/deltafan/join/relay.token
      - --listen=0.0.0.0:7410
      - --behind-proxy
    volumes: ["relay-us:/var/lib/deltafan", "join:/etc/deltafan/join:ro"]
    ports: ["127.0.0.1:7411:7410"]

  # Hangs from relay-eu, and from relay-us while that is away.
  relay-site:
    <<: *relay
    command:
      - deltafan-relay
      - --name=relay-site
      - --region=eu
      - --data=/var/lib/deltafan
      - --center=relay-eu:7401
      - --center=relay-us:7401
      - --token-file=/etc/deltafan/join/relay.token
      - --listen=0.0.0.0:7410
      - --behind-proxy
    volumes: ["relay-site:/var/lib/deltafan", "join:/etc/deltafan/join:ro"]
    ports: ["127.0.0.1:7412:7410"]

  # Makes the viewer token with which Prometheus scrapes.
  metrics-token:
    <<: *deltafan
    network_mode: service:center
    depends_on:
      center: { condition: service_healthy }
    command:
      - sh
      - -ec
      - |
        test -s /etc/deltafan/metrics/viewer.token ||
          deltafan token create --token-file /etc/deltafan/keys/admin.token --role viewer --ttl never \
            > /etc/deltafan/metrics/viewer.token
    volumes: ["keys:/etc/deltafan/keys:ro", "metrics-token:/etc/deltafan/metrics"]

  # Makes the agent's token, and a first version for it.
  edge-token:
    <<: *deltafan
    network_mode: service:center
    depends_on:
      center: { condition: service_healthy }
    command:
      - sh
      - -ec
      - |
        test ! -s /etc/deltafan/edge/edge.token || exit 0
        export DELTAFAN_TOKEN_FILE=/etc/deltafan/keys/admin.token
        deltafan put demo greeting hello
        deltafan token create --role edge --edge demo-1 --channel demo --ttl never > /etc/deltafan/edge/edge.token
    volumes: ["keys:/etc/deltafan/keys:ro", "edge-token:/etc/deltafan/edge"]

  agent:
    <<: *deltafan
    restart: unless-stopped
    stop_grace_period: 15s
    depends_on:
      edge-token: { condition: service_completed_successfully }
    command:
      - deltafan-agent
      - --relay=http://relay-eu:7410,http://relay-us:7410
      - --token-file=/etc/deltafan/edge/edge.token
      - --edge=demo-1
      - --channel=demo
      - --dir=/var/lib/deltafan/demo
      - --metrics=0.0.0.0:7420
    volumes: ["agent:/var/lib/deltafan", "edge-token:/etc/deltafan/edge:ro"]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:7420/readyz"]
      interval: 5s

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    depends_on:
      metrics-token: { condition: service_completed_successfully }
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics-token:/run/deltafan:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/deltafan.json
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/deltafan.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  agent:
  center:
  edge-token:
  join:
  keys:
  metrics-token:
  prometheus:
  relay-eu:
  relay-site:
  relay-us:
