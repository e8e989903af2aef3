# NOT RUN ON A CLUSTER: see README.md. The values that are marked must be set.

image:
  # Required. Build deploy/Dockerfile, and push it to a registry of yours.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required. `namespace` sandboxes share the node's kernel. `firecracker` needs KVM on the node, and
# an image that has Firecracker and a guest kernel. `gvisor` needs an image that has `runsc`.
backend: ""

# A Secret of yours with SIMMER_DATABASE and SIMMER_API_KEY. Unless the pods reach the bucket by an
# IAM role, it also has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
secretName: simmer
# A ServiceAccount of yours that has such a role.
serviceAccountName: ""

storage:
  # Required: s3://BUCKET or s3://BUCKET/PREFIX. The bucket must exist.
  url: ""
  # For a server other than Amazon's.
  endpoint: ""
  region: us-east-1

# The rest of simmer.toml, as text: see docs/configuration.md. The chart sets `listen`, `data_dir`,
# `backend`, `storage`, `database`, and the cluster's `name` and `listen`. The probes speak plain
# HTTP, so end TLS in front of the Service and leave `[tls]` out.
settings: |
  idle_pause = "30s"

  [cluster]
  lease = "30s"
  drain_wait = "60s"

  [uploads]
  every = "60s"
  max_loss = "10m"
  evict_after = "24h"
  cache_mib = 4096

# On the node, on ext4, XFS or Btrfs.
dataDir: /var/lib/simmer

port: 8787
# Hosts call each other here, at the pod's address.
linkPort: 8786
# Uses the node's address and ports in place of the pod's.
hostNetwork: false
# Whether that address is IPv6.
ipv6: false

# A pod that is told to stop has this long to move its sandboxes. Keep it well above `drain_wait`.
drainSeconds: 600
# Then it has this long to finish requests, and to pause and upload what is left.
stopSeconds: 120

# How many hosts an upgrade drains at once. The others need room for their sandboxes.
maxUnavailable: 1

service:
  type: ClusterIP
  port: 8787
  annotations: {}

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 5s
  labels: {}

# The gateway's own. Sandboxes are outside the pod's cgroup: bound them with `memory.budget_mib`.
resources:
  requests:
    cpu: 500m
    memory: 512Mi

nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
# More variables, such as SIMMER_LOG, as in a container's `env`.
extraEnv: []
# More files, such as the certificate of a database's private authority, as in a pod's `volumes` and `volumeMounts`.
extraVolumes: []
extraVolumeMounts: []
