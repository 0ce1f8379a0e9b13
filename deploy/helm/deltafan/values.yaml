image:
  # Where you pushed the image that deploy/Dockerfile builds.
  repository: deltafan
  # The chart's appVersion if empty.
  tag: ""
  pullSecrets: []

# A Secret of everything that `deltafan init --keys DIR` writes. Centers mount it, and relays its relay.token
# alone. Where only relays run, it needs only that key.
keysSecret: deltafan-keys

# Set one of these two.
tls:
  # A kubernetes.io/tls Secret. Renewals are picked up without a restart.
  secret: ""
  # Serve plain HTTP, because an ingress or a mesh terminates TLS.
  behindProxy: false

center:
  enabled: true
  # More than one needs PostgreSQL. One is active, and the others stand by.
  replicas: 1
  postgres:
    # A Secret whose key `url` is postgres://…. If empty, the store is SQLite on the volume.
    secret: ""
    # A Secret to mount at /etc/deltafan/postgres, for the files that the URL names, as in
    # sslrootcert=/etc/deltafan/postgres/ca.crt.
    tlsSecret: ""
  volume: { size: 10Gi, storageClass: "" }
  drainSeconds: 10
  # The API and the dashboard.
  service: { type: ClusterIP, annotations: {} }
  # One Service for each center, on UDP and TCP. Relays in other clusters need LoadBalancer or NodePort.
  # Turn `tcp` off if the cluster's load balancers cannot have both protocols.
  linkService: { type: ClusterIP, tcp: true, annotations: {} }
  extraArgs: []
  resources:
    requests: { cpu: 250m, memory: 512Mi }
  nodeSelector: {}
  tolerations: []

relay:
  enabled: true
  replicas: 2
  region: default
  # HOST:PORT of the link of each center, or of each relay to hang from, the preferred one first. If empty, the
  # centers of this release.
  centers: []
  # Takes relays below these, with one Service for each relay. The rest is as for the center's.
  linkService: { enabled: false, type: ClusterIP, tcp: true, annotations: {} }
  # The cache from which a relay serves if it restarts while the center is away.
  volume: { size: 5Gi, storageClass: "" }
  drainSeconds: 20
  service: { type: ClusterIP, annotations: {} }
  extraArgs: []
  # A relay runs one thread for each core of limits.cpu, rounded up. Without a limit, one for each of the node's.
  resources:
    requests: { cpu: "1", memory: 512Mi }
  nodeSelector: {}
  tolerations: []

# For the Prometheus Operator.
podMonitor:
  # A Secret whose key `token` is a viewer token. If empty, there is no PodMonitor.
  tokenSecret: ""
  labels: {}
  # With tls.secret: how Prometheus checks that certificate, such as { serverName: relay.example.com }.
  tlsConfig: {}
