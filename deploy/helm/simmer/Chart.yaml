apiVersion: v2
name: simmer
description: A Simmer host on each node. Linted and rendered, but not yet run on a cluster.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
