# docs/runbook.md explains each alert. The replicas of one fleet share a `job`, of any name.
groups:
  - name: laneway-targets
    rules:
      # The share of a class's requests that may miss their target: an objective of 99%.
      - record: job_class:laneway_miss_budget:ratio
        expr: 0.01 * group by (job, class) (laneway_ttft_target_seconds)
      - record: job_class:laneway_target_misses:rate5m
        expr: sum by (job, class) (rate(laneway_target_misses_total[5m]))
      # Invalid requests, those cancelled in time, and tenants past their limits are in neither term.
      - record: job_class:laneway_judged_requests:rate5m
        expr: |
          job_class:laneway_target_misses:rate5m
          + sum by (job, class) (rate(laneway_requests_total{outcome="on_target"}[5m]))

      # A burn of 1 uses up the budget exactly. With no traffic there is no value.
      - record: job_class:laneway_budget_burn:ratio_rate5m
        expr: |
          job_class:laneway_target_misses:rate5m
          / (job_class:laneway_judged_requests:rate5m > 0)
          / job_class:laneway_miss_budget:ratio
      - record: job_class:laneway_budget_burn:ratio_rate30m
        expr: |
          sum_over_time(job_class:laneway_target_misses:rate5m[30m])
          / (sum_over_time(job_class:laneway_judged_requests:rate5m[30m]) > 0)
          / job_class:laneway_miss_budget:ratio
      - record: job_class:laneway_budget_burn:ratio_rate1h
        expr: |
          sum_over_time(job_class:laneway_target_misses:rate5m[1h])
          / (sum_over_time(job_class:laneway_judged_requests:rate5m[1h]) > 0)
          / job_class:laneway_miss_budget:ratio
      - record: job_class:laneway_budget_burn:ratio_rate6h
        expr: |
          sum_over_time(job_class:laneway_target_misses:rate5m[6h])
          / (sum_over_time(job_class:laneway_judged_requests:rate5m[6h]) > 0)
          / job_class:laneway_miss_budget:ratio
      - record: job_class:laneway_budget_burn:ratio_rate3d
        expr: |
          sum_over_time(job_class:laneway_target_misses:rate5m[3d])
          / (sum_over_time(job_class:laneway_judged_requests:rate5m[3d]) > 0)
          / job_class:laneway_miss_budget:ratio

      # Each needs ten misses, so that one slow request on a quiet night wakes nobody.
      - alert: LanewayTargetsBurningFast
        expr: |
          (
            job_class:laneway_budget_burn:ratio_rate5m > 14.4
            and job_class:laneway_budget_burn:ratio_rate1h > 14.4
            and sum by (job, class) (increase(laneway_target_misses_total[1h])) >= 10
          ) or (
            job_class:laneway_budget_burn:ratio_rate30m > 6
            and job_class:laneway_budget_burn:ratio_rate6h > 6
            and sum by (job, class) (increase(laneway_target_misses_total[6h])) >= 10
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Class {{ $labels.class }} is missing its target far more often than it may.
          runbook: docs/runbook.md#lanewaytargetsburningfast
      - alert: LanewayTargetsBurningSlowly
        expr: |
          job_class:laneway_budget_burn:ratio_rate6h > 1
          and job_class:laneway_budget_burn:ratio_rate3d > 1
          and sum by (job, class) (increase(laneway_target_misses_total[6h])) >= 10
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Class {{ $labels.class }} keeps missing its target more often than it may.
          runbook: docs/runbook.md#lanewaytargetsburningslowly
      # Callers who give up early burn no budget, so a fleet that hangs would otherwise look idle.
      - alert: LanewayCallersGivingUp
        expr: |
          sum by (job, class) (increase(laneway_requests_total{outcome="cancelled"}[5m])) >= 10
          and on (job, class) laneway_ttft_target_seconds
          unless sum by (job, class) (rate(laneway_requests_total{outcome=~"on_target|late"}[5m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Callers of class {{ $labels.class }} are cancelling, and none gets a whole reply.
          runbook: docs/runbook.md#lanewaycallersgivingup

  - name: laneway-causes
    rules:
      # A job is known to be Laneway's by a series that it has lately had.
      - alert: LanewayDown
        expr: |
          (max by (job) (up) == 0 and on (job) last_over_time(laneway_config_current[1d]))
          or on () absent(laneway_config_current)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the gateway answers Prometheus.
          runbook: docs/runbook.md#lanewaydown
      - alert: LanewayReplicaDown
        expr: |
          up == 0
          and on (job, instance) last_over_time(laneway_config_current[1d])
          and on (job) up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} does not answer Prometheus.
          runbook: docs/runbook.md#lanewayreplicadown
      # An empty pool is a backend that is down. These two excuse it until it has been wanted for 10m.
      - alert: LanewayNoBackendUp
        expr: |
          max by (job) (
            laneway_backend_up unless on (job, backend) label_replace(
              max by (job, pool) (min_over_time(laneway_backends_wanted[10m])) == 0,
              "backend", "$1", "pool", "(.+)"
            )
          ) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Every backend is down.
          runbook: docs/runbook.md#lanewaynobackendup
      - alert: LanewayBackendDown
        expr: |
          min by (job, backend) (avg_over_time(laneway_backend_up[5m]) and laneway_backend_up) < 0.5
          unless on (job, backend) label_replace(
            max by (job, pool) (min_over_time(laneway_backends_wanted[10m])) == 0,
            "backend", "$1", "pool", "(.+)"
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} is down most of the time.
          runbook: docs/runbook.md#lanewaybackenddown
      - alert: LanewayRankDown
        expr: min by (job, backend) (0 < laneway_backend_ranks_up < laneway_backend_ranks)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} has only {{ $value }} of its ranks up.
          runbook: docs/runbook.md#lanewayrankdown
      # A request must leave room for its max_tokens, so a cap stops traffic before it reaches 0.
      - alert: LanewayBackendBudgetLow
        expr: min by (job, backend) (laneway_backend_budget_left_ratio) < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} has under a tenth of a rate limit or cap left.
          runbook: docs/runbook.md#lanewaybackendbudgetlow
      - alert: LanewayTenantBudgetLow
        expr: min by (job, tenant, limit) (laneway_tenant_cap_left_ratio{limit!="dollars_per_hour"}) < 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tenant {{ $labels.tenant }} has under a fifth of its {{ $labels.limit }} left.
          runbook: docs/runbook.md#lanewaytenantbudgetlow
      - alert: LanewayIssuerDown
        expr: min by (job) (laneway_issuer_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The signing keys of callers' tokens cannot be fetched.
          runbook: docs/runbook.md#lanewayissuerdown
      - alert: LanewayBackendHot
        expr: max by (job, backend) (laneway_backend_heat_ratio) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} is so hot that most bulk work is kept from it.
          runbook: docs/runbook.md#lanewaybackendhot
      - alert: LanewaySaturated
        expr: |
          rate(laneway_event_loop_lag_seconds_sum[5m])
          / rate(laneway_event_loop_lag_seconds_count[5m]) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} is short of processor time.
          runbook: docs/runbook.md#lanewaysaturated
      - alert: LanewayCoordinationLost
        expr: min by (job) (avg_over_time(laneway_coordination_up[2m]) and laneway_coordination_up) < 0.75
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot hear the store, and keeps to a safe share of the fleet.
          runbook: docs/runbook.md#lanewaycoordinationlost
      - alert: LanewayConfigRejected
        expr: min by (job) (laneway_config_current) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A change of the configuration was rejected, and a restart may fail on it.
          runbook: docs/runbook.md#lanewayconfigrejected
      - alert: LanewayJobStorageDown
        expr: min by (job) (laneway_job_storage_up) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting for their storage while their windows run out.
          runbook: docs/runbook.md#lanewayjobstoragedown
      - alert: LanewaySpendingNotStored
        expr: min by (job) (laneway_spending_storage_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Spending is not being stored, so a restart would refill the caps.
          runbook: docs/runbook.md#lanewayspendingnotstored
      - alert: LanewayUsageNotStored
        expr: min by (job) (laneway_admin_storage_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A replica can neither store usage nor learn of a revoked key or a drain.
          runbook: docs/runbook.md#lanewayusagenotstored
      - alert: LanewayJobsAtRisk
        expr: max by (job) (laneway_jobs_at_risk) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: At its present rate, a job may not end within its window.
          runbook: docs/runbook.md#lanewayjobsatrisk
