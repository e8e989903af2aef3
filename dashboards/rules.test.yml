# Run with: promtool test rules dashboards/rules.test.yml
rule_files:
  - rules.yml

evaluation_interval: 1m

tests:
  - name: a gateway is down after a minute, not after one lost scrape
    interval: 1m
    input_series:
      - { series: 'up{job="simmer", instance="a"}', values: "1 0 1 0 0" }
      - { series: 'up{job="other", instance="b"}', values: "0x4" }
    alert_rule_test:
      - { eval_time: 1m, alertname: SimmerDown }
      - eval_time: 4m
        alertname: SimmerDown
        exp_alerts:
          - exp_labels: { severity: critical, job: simmer, instance: a }
            exp_annotations: { summary: "Gateway a cannot be scraped." }

  - name: the error ratio ignores probes and client errors, and is zero when nothing has failed
    interval: 1m
    input_series:
      - { series: 'simmer_http_requests_total{instance="a", route="/run", status="200"}', values: "0+180x20" }
      - { series: 'simmer_http_requests_total{instance="a", route="/run", status="500"}', values: "0+60x20" }
      - { series: 'simmer_http_requests_total{instance="a", route="/health", status="200"}', values: "0+600x20" }
      - { series: 'simmer_http_requests_total{instance="b", route="/run", status="404"}', values: "0+60x20" }
      - { series: 'simmer_http_requests_total{instance="b", route="/ready", status="503"}', values: "0+60x20" }
      - { series: 'simmer_http_requests_total{instance="idle", route="/run", status="500"}', values: "7x20" }
    promql_expr_test:
      - expr: instance:simmer_http_errors:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - { labels: 'instance:simmer_http_errors:ratio_rate5m{instance="a"}', value: 0.25 }
          - { labels: 'instance:simmer_http_errors:ratio_rate5m{instance="b"}', value: 0 }
    alert_rule_test:
      - { eval_time: 3m, alertname: SimmerServerErrors }
      - eval_time: 10m
        alertname: SimmerServerErrors
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "a answers 25% of requests with a 5xx." }

  - name: fast warm claims do not hide slow wakes
    interval: 1m
    input_series:
      - { series: 'simmer_activation_seconds_bucket{template="py", source="warm", le="0.5"}', values: "0+60000x20" }
      - { series: 'simmer_activation_seconds_bucket{template="py", source="warm", le="2.5"}', values: "0+60000x20" }
      - { series: 'simmer_activation_seconds_bucket{template="py", source="warm", le="+Inf"}', values: "0+60000x20" }
      - { series: 'simmer_activation_seconds_bucket{template="py", source="resume", le="0.5"}', values: "0+60x20" }
      - { series: 'simmer_activation_seconds_bucket{template="py", source="resume", le="2.5"}', values: "0+120x20" }
      - { series: 'simmer_activation_seconds_bucket{template="py", source="resume", le="+Inf"}', values: "0+120x20" }
    promql_expr_test:
      - expr: round(1000 * template_source:simmer_activation_seconds:p50_rate5m)
        eval_time: 10m
        exp_samples:
          - { labels: '{template="py", source="warm"}', value: 250 }
          - { labels: '{template="py", source="resume"}', value: 500 }
    alert_rule_test:
      - { eval_time: 5m, alertname: SimmerActivationSlow }
      - eval_time: 15m
        alertname: SimmerActivationSlow
        exp_alerts:
          - exp_labels: { severity: warning, template: py, source: resume }
            exp_annotations: { summary: "The p99 of resume activations of py is over a second." }

  - name: misses alert only for a busy template that has a pool
    interval: 1m
    input_series:
      - { series: 'simmer_activation_seconds_count{template="busy", source="warm"}', values: "0+180x20" }
      - { series: 'simmer_activation_seconds_count{template="busy", source="cold"}', values: "0+60x20" }
      - { series: 'simmer_activation_seconds_count{template="busy", source="active"}', values: "0+6000x20" }
      - { series: 'simmer_activation_seconds_count{template="fine", source="warm"}', values: "0+60x20" }
      - { series: 'simmer_activation_seconds_count{template="quiet", source="cold"}', values: "0+1x20" }
      - { series: 'simmer_activation_seconds_count{template="unpooled", source="cold"}', values: "0+60x20" }
      - { series: 'simmer_pool_target{template="busy"}', values: "4x20" }
      - { series: 'simmer_pool_target{template="fine"}', values: "4x20" }
      - { series: 'simmer_pool_target{template="quiet"}', values: "4x20" }
      - { series: 'simmer_pool_target{template="unpooled"}', values: "0x20" }
    promql_expr_test:
      - expr: 100 * template:simmer_pool_hits:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - { labels: '{template="busy"}', value: 75 }
          - { labels: '{template="fine"}', value: 100 }
          - { labels: '{template="quiet"}', value: 0 }
          - { labels: '{template="unpooled"}', value: 0 }
    alert_rule_test:
      - eval_time: 15m
        alertname: SimmerPoolMissing
        exp_alerts:
          - exp_labels: { severity: warning, template: busy }
            exp_annotations: { summary: "Only 75% of claims on busy find a warm sandbox." }

  - name: a broken template alerts, while a drained pool or a single failure does not
    interval: 1m
    input_series:
      - { series: 'simmer_pool_ready{instance="a", template="broken"}', values: "0x10" }
      - { series: 'simmer_pool_target{instance="a", template="broken"}', values: "4x10" }
      - { series: 'simmer_pool_failures_total{instance="a", template="broken"}', values: "0+2x10" }
      - { series: 'simmer_pool_ready{instance="a", template="bursty"}', values: "0 0 0 4 0 0 0 4 0 0 0" }
      - { series: 'simmer_pool_target{instance="a", template="bursty"}', values: "4x10" }
      - { series: 'simmer_pool_failures_total{instance="a", template="bursty"}', values: "0 1x9" }
      - { series: 'simmer_pool_ready{instance="a", template="unpooled"}', values: "0x10" }
      - { series: 'simmer_pool_target{instance="a", template="unpooled"}', values: "0x10" }
    alert_rule_test:
      - eval_time: 10m
        alertname: SimmerPoolEmpty
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, template: broken }
            exp_annotations: { summary: "The pool of broken on a stays empty." }
      - eval_time: 10m
        alertname: SimmerTemplateFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, template: broken }
            exp_annotations: { summary: "Sandboxes of broken keep failing to start on a." }

  - name: memory alerts on what is used, not on what is promised
    interval: 1m
    input_series:
      - { series: 'simmer_memory_bytes{instance="a", kind="budget"}', values: "1000x15" }
      - { series: 'simmer_memory_bytes{instance="a", kind="used"}', values: "950x15" }
      - { series: 'simmer_memory_bytes{instance="b", kind="budget"}', values: "1000x15" }
      - { series: 'simmer_memory_bytes{instance="b", kind="used"}', values: "300x15" }
      - { series: 'simmer_memory_bytes{instance="b", kind="promised"}', values: "4000x15" }
    alert_rule_test:
      - { eval_time: 5m, alertname: SimmerMemoryHigh }
      - eval_time: 15m
        alertname: SimmerMemoryHigh
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a uses 95% of its memory budget." }

  - name: a full host alerts, while one spike or a caller's rate limit does not
    interval: 1m
    input_series:
      - { series: 'simmer_refused_total{instance="a", reason="memory"}', values: "0+5x15" }
      - { series: 'simmer_refused_total{instance="a", reason="queue"}', values: "0 900x14" }
      - { series: 'simmer_refused_total{instance="a", reason="rate"}', values: "0+500x15" }
    alert_rule_test:
      - eval_time: 12m
        alertname: SimmerOverloaded
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, reason: memory }
            exp_annotations: { summary: "a keeps refusing requests (memory)." }

  - name: a lease alerts at half of its own length, and for as long as it stays out
    interval: 1m
    input_series:
      - { series: 'simmer_lease_seconds{instance="a"}', values: "27 26 20 12 0x20" }
      - { series: 'simmer_lease_seconds{instance="short"}', values: "1.8 1.6 1.7x22" }
    alert_rule_test:
      - { eval_time: 2m, alertname: SimmerLeaseRunningOut }
      - eval_time: 3m
        alertname: SimmerLeaseRunningOut
        exp_alerts: &lease
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "a cannot renew its lease, and its sandboxes freeze when that runs out." }
      - { eval_time: 20m, alertname: SimmerLeaseRunningOut, exp_alerts: *lease }

  - name: uploads alert when they fall behind, not while changes wait for their turn
    interval: 1m
    input_series:
      - { series: 'simmer_upload_lag_seconds{instance="a"}', values: "0+60x10" }
      - { series: 'simmer_upload_lag_seconds{instance="b"}', values: "59x10" }
    alert_rule_test:
      - { eval_time: 5m, alertname: SimmerUploadsBehind }
      - eval_time: 7m
        alertname: SimmerUploadsBehind
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "Losing a would lose 7m 0s of changes." }

  - name: a lost host gives one alert however many see it, and a drained one gives none
    interval: 1m
    input_series:
      - { series: 'simmer_hosts{instance="a", status="down"}', values: "0x4 1x5" }
      - { series: 'simmer_hosts{instance="b", status="down"}', values: "0x4 1x5" }
      - { series: 'simmer_hosts{instance="a", status="drained"}', values: "1x10" }
    alert_rule_test:
      - { eval_time: 6m, alertname: SimmerHostDown }
      - eval_time: 8m
        alertname: SimmerHostDown
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "Hosts whose lease has run out: 1." }

  - name: uploads that keep failing alert, and one burst of failures does not
    interval: 30s
    input_series:
      - { series: 'simmer_upload_failures_total{instance="a"}', values: "0+1x20" }
      - { series: 'simmer_upload_failures_total{instance="b"}', values: "0 0 500x18" }
    alert_rule_test:
      - eval_time: 4m
        alertname: SimmerUploadsFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Uploads from a keep failing." }

  - name: a single recovery alerts, for ten minutes
    interval: 1m
    input_series:
      - { series: 'simmer_recoveries_total{instance="a"}', values: "0 0 0 1x20" }
    alert_rule_test:
      - { eval_time: 2m, alertname: SimmerSandboxesRecovered }
      - eval_time: 3m
        alertname: SimmerSandboxesRecovered
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "Sandboxes of a lost host were started from their last upload, without later changes."
      - { eval_time: 15m, alertname: SimmerSandboxesRecovered }

  - name: a low disk, busy cores and memory that paused sandboxes keep each name their host
    interval: 1m
    input_series:
      - { series: 'simmer_disk_bytes{instance="a", kind="size"}', values: "100x30" }
      - { series: 'simmer_disk_bytes{instance="a", kind="free"}', values: "50x9 5x20" }
      - { series: 'simmer_host_cores{instance="a"}', values: "2x30" }
      - { series: 'simmer_host_cpu_seconds{instance="a"}', values: "0+114x30" }
      - { series: 'simmer_host_cores{instance="b"}', values: "8x30" }
      - { series: 'simmer_host_cpu_seconds{instance="b"}', values: "0+114x30" }
      - { series: 'simmer_memory_bytes{instance="a", kind="budget"}', values: "100x30" }
      - { series: 'simmer_memory_bytes{instance="a", kind="paused"}', values: "40x9 60x20" }
    alert_rule_test:
      - { eval_time: 9m, alertname: SimmerDiskLow }
      - { eval_time: 9m, alertname: SimmerMemoryHeldByPaused }
      - eval_time: 30m
        alertname: SimmerDiskLow
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "Only 5% of the disk of a is free." }
      - eval_time: 30m
        alertname: SimmerCpuBusy
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The cores of a are 95% busy." }
      - eval_time: 30m
        alertname: SimmerMemoryHeldByPaused
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "Paused sandboxes hold over half of the memory budget of a: add swap, restart them, or set memory.end_paused."
