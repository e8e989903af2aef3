groups:
  # One group, so that each alert sees the recorded values of the same evaluation.
  - name: simmer
    rules:
      - record: template_source:simmer_activation_seconds:p50_rate5m
        expr: histogram_quantile(0.5, sum by (template, source, le) (rate(simmer_activation_seconds_bucket[5m])))

      - record: template_source:simmer_activation_seconds:p99_rate5m
        expr: histogram_quantile(0.99, sum by (template, source, le) (rate(simmer_activation_seconds_bucket[5m])))

      # Only warm and cold activations ask the pool for a sandbox.
      - record: template:simmer_pool_claims:rate5m
        expr: sum by (template) (rate(simmer_activation_seconds_count{source=~"warm|cold"}[5m]))

      # A series appears with its first event, so "or 0 *" stands in for one that has had none.
      - record: template:simmer_pool_hits:ratio_rate5m
        expr: |
          (
            sum by (template) (rate(simmer_activation_seconds_count{source="warm"}[5m]))
            or 0 * template:simmer_pool_claims:rate5m
          ) / (template:simmer_pool_claims:rate5m > 0)

      # Probes would dilute the error ratio, and /ready answers 503 while the pools first fill.
      - record: instance:simmer_http_requests:rate5m
        expr: sum by (instance) (rate(simmer_http_requests_total{route!~"/health|/ready|/metrics"}[5m]))

      - record: instance:simmer_http_errors:ratio_rate5m
        expr: |
          (
            sum by (instance) (rate(simmer_http_requests_total{route!~"/health|/ready|/metrics", status=~"5.."}[5m]))
            or 0 * instance:simmer_http_requests:rate5m
          ) / (instance:simmer_http_requests:rate5m > 0)

      - record: instance:simmer_memory_used:ratio
        expr: |
          sum by (instance) (simmer_memory_bytes{kind="used"})
          / (sum by (instance) (simmer_memory_bytes{kind="budget"}) > 0)

      - record: instance:simmer_disk_free:ratio
        expr: |
          sum by (instance) (simmer_disk_bytes{kind="free"})
          / (sum by (instance) (simmer_disk_bytes{kind="size"}) > 0)

      - record: instance:simmer_cpu_busy:ratio_rate5m
        expr: sum by (instance) (rate(simmer_host_cpu_seconds[5m]) / simmer_host_cores)

      - alert: SimmerDown
        expr: up{job="simmer"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Gateway {{ $labels.instance }} cannot be scraped."

      - alert: SimmerServerErrors
        expr: instance:simmer_http_errors:ratio_rate5m > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} answers {{ $value | humanizePercentage }} of requests with a 5xx."

      - alert: SimmerActivationSlow
        expr: template_source:simmer_activation_seconds:p99_rate5m > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The p99 of {{ $labels.source }} activations of {{ $labels.template }} is over a second."

      # A template with no pool starts cold by choice, and a handful of claims proves nothing.
      - alert: SimmerPoolMissing
        expr: |
          template:simmer_pool_hits:ratio_rate5m < 0.9
          and template:simmer_pool_claims:rate5m > 0.1
          and sum by (template) (simmer_pool_target) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of claims on {{ $labels.template }} find a warm sandbox."

      - alert: SimmerPoolEmpty
        expr: simmer_pool_ready == 0 and simmer_pool_target > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The pool of {{ $labels.template }} on {{ $labels.instance }} stays empty."

      # The window is long because a failing template is retried with back-off.
      - alert: SimmerTemplateFailing
        expr: increase(simmer_pool_failures_total[10m]) > 3
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Sandboxes of {{ $labels.template }} keep failing to start on {{ $labels.instance }}."

      - alert: SimmerMemoryHigh
        expr: instance:simmer_memory_used:ratio > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory budget."

      - alert: SimmerMemoryHeldByPaused
        expr: |
          sum by (instance) (simmer_memory_bytes{kind="paused"})
          > sum by (instance) (simmer_memory_bytes{kind="budget"}) / 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Paused sandboxes hold over half of the memory budget of {{ $labels.instance }}: add swap, restart them, or set memory.end_paused."

      - alert: SimmerDiskLow
        expr: instance:simmer_disk_free:ratio < 0.1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the disk of {{ $labels.instance }} is free."

      - alert: SimmerCpuBusy
        expr: instance:simmer_cpu_busy:ratio_rate5m > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The cores of {{ $labels.instance }} are {{ $value | humanizePercentage }} busy."

      # Rate limits and quotas are the caller's doing; these two reasons mean that the host is full.
      - alert: SimmerOverloaded
        expr: rate(simmer_refused_total{reason=~"memory|queue"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests ({{ $labels.reason }})."

  # A single host has no lease, and without storage no uploads, so these stay silent there.
  - name: simmer-cluster
    rules:
      # Against what it had lately, since the lease is a setting. It has seconds left, so no "for".
      - alert: SimmerLeaseRunningOut
        expr: simmer_lease_seconds <= max_over_time(simmer_lease_seconds[10m]) / 2
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot renew its lease, and its sandboxes freeze when that runs out."

      # Half of the default uploads.max_loss, at which a sandbox refuses calls.
      - alert: SimmerUploadsBehind
        expr: simmer_upload_lag_seconds > 300
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Losing {{ $labels.instance }} would lose {{ $value | humanizeDuration }} of changes."

      # Every host reports it, and one alert is enough.
      - alert: SimmerHostDown
        expr: max(simmer_hosts{status="down"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Hosts whose lease has run out: {{ $value }}."

      - alert: SimmerUploadsFailing
        expr: increase(simmer_upload_failures_total[2m]) > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "Uploads from {{ $labels.instance }} keep failing."

      - alert: SimmerSandboxesRecovered
        expr: sum(increase(simmer_recoveries_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Sandboxes of a lost host were started from their last upload, without later changes."
