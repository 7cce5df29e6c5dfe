# For `promtool test rules`. A series has a value a minute unless its case says otherwise.
rule_files: [../../deploy/prometheus-rules.yml]
evaluation_interval: 1m
group_eval_order: [laneway-targets, laneway-causes]

tests:
  - name: an outage after a good hour pages within minutes, and clears when it ends
    interval: 1m
    input_series:
      - {series: 'laneway_ttft_target_seconds{job="j", instance="a", class="chat"}', values: 0.5x120}
      - {series: 'laneway_ttft_target_seconds{job="j", instance="b", class="chat"}', values: 0.5x120}
      - {series: 'laneway_requests_total{job="j", instance="a", class="chat", outcome="on_target"}', values: 0+60x60 3600x14 3660+60x44}
      - {series: 'laneway_requests_total{job="j", instance="b", class="chat", outcome="on_target"}', values: 0+20x120}
      - {series: 'laneway_requests_total{job="j", instance="a", class="chat", outcome="cancelled"}', values: 0+900x120}
      - {series: 'laneway_requests_total{job="j", instance="a", class="chat", outcome="invalid"}', values: 0+900x120}
      - {series: 'laneway_target_misses_total{job="j", instance="a", class="chat", cause="failed"}', values: 0x60 60+60x14 900x44}
      - {series: 'laneway_target_misses_total{job="j", instance="b", class="chat", cause="failed"}', values: 0x120}
    promql_expr_test:
      - expr: round(job_class:laneway_budget_burn:ratio_rate5m)
        eval_time: 70m
        exp_samples: [{labels: '{job="j", class="chat"}', value: 75}]
    alert_rule_test:
      - {alertname: LanewayTargetsBurningFast, eval_time: 62m}
      - alertname: LanewayTargetsBurningFast
        eval_time: 74m
        exp_alerts: &burning_fast
          - exp_labels: {job: j, class: chat, severity: critical}
            exp_annotations:
              summary: Class chat is missing its target far more often than it may.
              runbook: docs/runbook.md#lanewaytargetsburningfast
      - {alertname: LanewayTargetsBurningFast, eval_time: 115m}
      - {alertname: LanewayCallersGivingUp, eval_time: 74m}

  - name: after six good hours, the short windows page before the long ones would
    interval: 1m
    input_series:
      - {series: 'laneway_ttft_target_seconds{job="j", class="chat"}', values: 0.5x380}
      - {series: 'laneway_requests_total{job="j", class="chat", outcome="on_target"}', values: 0+60x360 21600x19}
      - {series: 'laneway_target_misses_total{job="j", class="chat", cause="refused"}', values: 0x360 60+60x19}
    alert_rule_test:
      - {alertname: LanewayTargetsBurningFast, eval_time: 375m, exp_alerts: *burning_fast}

  - name: 8% of misses pages, 2% is a warning, and 0.5% is within the budget
    interval: 1m
    input_series:
      - {series: 'laneway_ttft_target_seconds{job="j", class="chat"}', values: 0.5x90}
      - {series: 'laneway_requests_total{job="j", class="chat", outcome="on_target"}', values: 0+92x90}
      - {series: 'laneway_target_misses_total{job="j", class="chat", cause="pace"}', values: 0+8x10 80x79}
      - {series: 'laneway_ttft_target_seconds{job="j", class="slow"}', values: 5x90}
      - {series: 'laneway_requests_total{job="j", class="slow", outcome="on_target"}', values: 0+98x90}
      - {series: 'laneway_target_misses_total{job="j", class="slow", cause="queue"}', values: 0+2x90}
      - {series: 'laneway_ttft_target_seconds{job="j", class="fine"}', values: 5x90}
      - {series: 'laneway_requests_total{job="j", class="fine", outcome="on_target"}', values: 0+199x90}
      - {series: 'laneway_target_misses_total{job="j", class="fine", cause="queue"}', values: 0+1x90}
    alert_rule_test:
      - {alertname: LanewayTargetsBurningFast, eval_time: 10m, exp_alerts: *burning_fast}
      - {alertname: LanewayTargetsBurningSlowly, eval_time: 30m}
      - alertname: LanewayTargetsBurningSlowly
        eval_time: 90m
        exp_alerts:
          - exp_labels: {job: j, class: slow, severity: warning}
            exp_annotations:
              summary: Class slow keeps missing its target more often than it may.
              runbook: docs/runbook.md#lanewaytargetsburningslowly

  - name: no traffic, a few misses on a quiet night, and a class with no target raise nothing
    interval: 1m
    input_series:
      - {series: 'laneway_config_current{job="j"}', values: 1x90}
      - {series: 'laneway_ttft_target_seconds{job="j", class="idle"}', values: 0.5x90}
      - {series: 'laneway_requests_total{job="j", class="idle", outcome="on_target"}', values: 7x90}
      - {series: 'laneway_target_misses_total{job="j", class="idle", cause="pace"}', values: 50x90}
      - {series: 'laneway_ttft_target_seconds{job="j", class="quiet"}', values: 0.5x90}
      - {series: 'laneway_requests_total{job="j", class="quiet", outcome="on_target"}', values: 0x90}
      - {series: 'laneway_target_misses_total{job="j", class="quiet", cause="pace"}', values: 0x5 3x84}
      - {series: 'laneway_requests_total{job="j", class="batch", outcome="on_target"}', values: 0x90}
      - {series: 'laneway_requests_total{job="j", class="batch", outcome="cancelled"}', values: 0+60x90}
      - {series: 'laneway_target_misses_total{job="j", class="batch", cause="pace"}', values: 0+60x90}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])', eval_time: 90m}
      - {expr: '{__name__=~".*budget_burn.*", class="idle"}', eval_time: 90m}

  - name: callers give up on a fleet that hangs
    interval: 1m
    input_series:
      - {series: 'laneway_ttft_target_seconds{job="j", class="chat"}', values: 0.5x20}
      - {series: 'laneway_requests_total{job="j", class="chat", outcome="on_target"}', values: 0+60x10 600x9}
      - {series: 'laneway_requests_total{job="j", class="chat", outcome="cancelled"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: LanewayCallersGivingUp, eval_time: 10m}
      - alertname: LanewayCallersGivingUp
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: j, class: chat, severity: critical}
            exp_annotations:
              summary: Callers of class chat are cancelling, and none gets a whole reply.
              runbook: docs/runbook.md#lanewaycallersgivingup

  - name: one replica stops and then the other, beside a job that is not Laneway
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="a"}', values: 1x4 0x30}
      - {series: 'laneway_config_current{job="j", instance="a"}', values: 1x4 stale}
      - {series: 'up{job="j", instance="b"}', values: 1x19 0x15}
      - {series: 'laneway_config_current{job="j", instance="b"}', values: 1x19 stale}
      - {series: 'up{job="other", instance="c"}', values: 0x35}
    alert_rule_test:
      - {alertname: LanewayDown, eval_time: 18m}
      - alertname: LanewayReplicaDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: j, instance: a, severity: warning}
            exp_annotations:
              summary: Replica a does not answer Prometheus.
              runbook: docs/runbook.md#lanewayreplicadown
      - {alertname: LanewayReplicaDown, eval_time: 35m}
      - alertname: LanewayDown
        eval_time: 23m
        exp_alerts:
          - exp_labels: {job: j, severity: critical}
            exp_annotations: &down
              summary: No replica of the gateway answers Prometheus.
              runbook: docs/runbook.md#lanewaydown

  - name: no replica is discovered at all
    interval: 1m
    alert_rule_test:
      - alertname: LanewayDown
        eval_time: 3m
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *down}]

  - name: one engine loses a rank, and another is down altogether
    interval: 1m
    input_series:
      - {series: 'laneway_backend_ranks{job="j", instance="a", backend="gpu"}', values: 8x20}
      - {series: 'laneway_backend_ranks_up{job="j", instance="a", backend="gpu"}', values: 8x4 7x15}
      - {series: 'laneway_backend_ranks{job="j", instance="a", backend="tpu"}', values: 2x20}
      - {series: 'laneway_backend_ranks_up{job="j", instance="a", backend="tpu"}', values: 0x20}
    alert_rule_test:
      - alertname: LanewayRankDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: j, backend: gpu, severity: warning}
            exp_annotations:
              summary: Backend gpu has only 7 of its ranks up.
              runbook: docs/runbook.md#lanewayrankdown

  - name: a backend flaps for one replica, and later all are down for both
    interval: 1m
    input_series:
      - {series: 'laneway_backend_up{job="j", instance="a", backend="gpu"}', values: 0x4 1 0x4 1 0x18}
      - {series: 'laneway_backend_up{job="j", instance="b", backend="gpu"}', values: 1x19 0x10}
      - {series: 'laneway_backend_up{job="j", instance="a", backend="tpu"}', values: 1x11 0x18}
      - {series: 'laneway_backend_up{job="j", instance="b", backend="tpu"}', values: 1x19 0x10}
    alert_rule_test:
      - {alertname: LanewayNoBackendUp, eval_time: 18m}
      - alertname: LanewayBackendDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: j, backend: gpu, severity: warning}
            exp_annotations:
              summary: Backend gpu is down most of the time.
              runbook: docs/runbook.md#lanewaybackenddown
      - alertname: LanewayNoBackendUp
        eval_time: 23m
        exp_alerts:
          - exp_labels: {job: j, severity: critical}
            exp_annotations: {summary: Every backend is down., runbook: docs/runbook.md#lanewaynobackendup}

  - name: what both replicas report is one alert, and is not added up
    interval: 1m
    input_series:
      - {series: 'laneway_backend_budget_left_ratio{job="j", instance="a", backend="groq"}', values: 0.06x40}
      - {series: 'laneway_backend_budget_left_ratio{job="j", instance="b", backend="groq"}', values: 0.06x40}
      - {series: 'laneway_backend_budget_left_ratio{job="j", instance="a", backend="burst"}', values: 0x9 1 0x9 1 0x9 1 0x7}
      - {series: 'laneway_backend_heat_ratio{job="j", instance="a", backend="hot"}', values: 0.9x40}
      - {series: 'laneway_backend_heat_ratio{job="j", instance="b", backend="hot"}', values: 0.9x40}
      - {series: 'laneway_backend_heat_ratio{job="j", instance="a", backend="warm"}', values: 0.3x40}
      - {series: 'laneway_backend_heat_ratio{job="j", instance="b", backend="warm"}', values: 0.3x40}
      - {series: 'laneway_jobs_at_risk{job="j", instance="a"}', values: 1x40}
      - {series: 'laneway_jobs_at_risk{job="j", instance="b"}', values: 1x40}
      - {series: 'laneway_tenant_cap_left_ratio{job="j", tenant="low", limit="dollars_per_month"}', values: 0.19x40}
      - {series: 'laneway_tenant_cap_left_ratio{job="j", tenant="low", limit="dollars_per_hour"}', values: 0x40}
      - {series: 'laneway_tenant_cap_left_ratio{job="j", tenant="fine", limit="dollars_per_month"}', values: 0.21x40}
      - {series: 'laneway_issuer_up{job="j", instance="a"}', values: 0x40}
    alert_rule_test:
      - alertname: LanewayTenantBudgetLow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, tenant: low, limit: dollars_per_month, severity: warning}
            exp_annotations:
              summary: Tenant low has under a fifth of its dollars_per_month left.
              runbook: docs/runbook.md#lanewaytenantbudgetlow
      - alertname: LanewayIssuerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations:
              summary: The signing keys of callers' tokens cannot be fetched.
              runbook: docs/runbook.md#lanewayissuerdown
      - alertname: LanewayBackendBudgetLow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, backend: groq, severity: warning}
            exp_annotations:
              summary: Backend groq has under a tenth of a rate limit or cap left.
              runbook: docs/runbook.md#lanewaybackendbudgetlow
      - alertname: LanewayBackendHot
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, backend: hot, severity: warning}
            exp_annotations:
              summary: Backend hot is so hot that most bulk work is kept from it.
              runbook: docs/runbook.md#lanewaybackendhot
      - {alertname: LanewayJobsAtRisk, eval_time: 20m}
      - alertname: LanewayJobsAtRisk
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations:
              summary: At its present rate, a job may not end within its window.
              runbook: docs/runbook.md#lanewayjobsatrisk

  - name: a healthy replica does not hide another's trouble
    interval: 1m
    input_series:
      - {series: 'laneway_event_loop_lag_seconds_sum{job="j", instance="a"}', values: 0+30x20}
      - {series: 'laneway_event_loop_lag_seconds_count{job="j", instance="a"}', values: 0+600x20}
      - {series: 'laneway_event_loop_lag_seconds_sum{job="j", instance="b"}', values: 0+1x20}
      - {series: 'laneway_event_loop_lag_seconds_count{job="j", instance="b"}', values: 0+1200x20}
      - {series: 'laneway_config_current{job="j", instance="a"}', values: 0x15 1x4}
      - {series: 'laneway_config_current{job="j", instance="b"}', values: 1x20}
      - {series: 'laneway_job_storage_up{job="j", instance="a"}', values: 0x20}
      - {series: 'laneway_spending_storage_up{job="j", instance="a"}', values: 0x20}
      - {series: 'laneway_admin_storage_up{job="j", instance="a"}', values: 0x20}
      - {series: 'laneway_job_storage_up{job="j", instance="b"}', values: 1x20}
    alert_rule_test:
      - alertname: LanewaySaturated
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, instance: a, severity: warning}
            exp_annotations:
              summary: Replica a is short of processor time.
              runbook: docs/runbook.md#lanewaysaturated
      - alertname: LanewayConfigRejected
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations:
              summary: A change of the configuration was rejected, and a restart may fail on it.
              runbook: docs/runbook.md#lanewayconfigrejected
      - {alertname: LanewayConfigRejected, eval_time: 17m}
      - alertname: LanewayUsageNotStored
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations:
              summary: A replica can neither store usage nor learn of a revoked key or a drain.
              runbook: docs/runbook.md#lanewayusagenotstored
      - alertname: LanewaySpendingNotStored
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations:
              summary: Spending is not being stored, so a restart would refill the caps.
              runbook: docs/runbook.md#lanewayspendingnotstored
      - alertname: LanewayJobStorageDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, severity: critical}
            exp_annotations:
              summary: Jobs are waiting for their storage while their windows run out.
              runbook: docs/runbook.md#lanewayjobstoragedown

  - name: a replica that stays cut off from the store warns, and the store's restart does not
    interval: 1m
    input_series:
      - {series: 'laneway_coordination_up{job="j", instance="a"}', values: 1x4 0x9 1x5}
      - {series: 'laneway_coordination_up{job="j", instance="b"}', values: 1x20}
      - {series: 'laneway_coordination_up{job="brief", instance="c"}', values: 1x8 0 1x10}
    alert_rule_test:
      - alertname: LanewayCoordinationLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations:
              summary: A replica cannot hear the store, and keeps to a safe share of the fleet.
              runbook: docs/runbook.md#lanewaycoordinationlost
      - {alertname: LanewayCoordinationLost, eval_time: 18m}

  - name: a pool that is scaled to zero pages only if it is wanted and does not come
    interval: 1m
    input_series:
      - {series: 'laneway_backend_up{job="j", instance="a", backend="gpu"}', values: 0x50}
      - {series: 'laneway_backends_wanted{job="j", instance="a", pool="gpu"}', values: 0x30 1x19}
    alert_rule_test:
      - {alertname: LanewayBackendDown, eval_time: 30m}
      - {alertname: LanewayNoBackendUp, eval_time: 30m}
      - {alertname: LanewayNoBackendUp, eval_time: 38m}
      - alertname: LanewayNoBackendUp
        eval_time: 45m
        exp_alerts:
          - exp_labels: {job: j, severity: critical}
            exp_annotations:
              summary: Every backend is down.
              runbook: docs/runbook.md#lanewaynobackendup
