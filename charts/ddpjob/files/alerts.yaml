# A rules file for plain Prometheus, and the source of the chart's PrometheusRule.
# Every rule drops the label `pod`: a job has many agents, and the operator's pod changes with the leader.
groups:
  - name: ddpjob
    rules:
      - alert: DDPJobStalled
        # min: the other nodes wait while one is busy, as when rank 0 evaluates.
        expr: |
          min by (namespace, ddpjob) (ddpjob_idle_seconds) > 300
          unless on (namespace, ddpjob) ddpjob_job_phase{phase=~"Suspended|Succeeded|Failed"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.ddpjob }} has made no progress for {{ $value | humanizeDuration }}."
          runbook_url: docs/alerts.md#ddpjobstalled

      - alert: DDPJobRestartingOften
        # Not increase(), which extrapolates, and misses a restart between two leaders' series.
        expr: |
          sum by (namespace, ddpjob) (
            max by (namespace, ddpjob, reason) (ddpjob_restarts_total{reason!~"Resizing|Suspending|PodLeaving"})
            - min by (namespace, ddpjob, reason) (min_over_time(ddpjob_restarts_total[30m]))
          ) >= 3
          unless on (namespace, ddpjob) ddpjob_job_phase{phase=~"Suspended|Succeeded|Failed"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.ddpjob }} has had {{ $value }} faults in 30 minutes."
          runbook_url: docs/alerts.md#ddpjobrestartingoften

      - alert: DDPJobCheckpointStale
        # The 10 minutes are for the start, and for a slow commit.
        expr: |
          max by (namespace, ddpjob) (ddpjob_checkpoint_age_seconds)
          > 2 * max by (namespace, ddpjob) (ddpjob_checkpoint_interval_seconds > 0) + 600
          and on (namespace, ddpjob) ddpjob_job_phase{phase="Running"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.ddpjob }} has had no checkpoint for {{ $value | humanizeDuration }}."
          runbook_url: docs/alerts.md#ddpjobcheckpointstale

      - alert: DDPJobLossNotFinite
        # Zero times NaN or an infinity is NaN, which differs from everything.
        expr: |
          count by (namespace, ddpjob, name) (0 * ddpjob_reported{name=~"(.*[_/.])?loss"} != 0)
          unless on (namespace, ddpjob) ddpjob_job_phase{phase=~"Suspended|Succeeded|Failed"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.ddpjob }} reports a {{ $labels.name }} that is NaN or infinite."
          runbook_url: docs/alerts.md#ddpjoblossnotfinite

      - alert: DDPJobStraggler
        expr: |
          max by (namespace, ddpjob, rank, node) (ddpjob_straggler_slowdown_ratio)
          unless on (namespace, ddpjob) ddpjob_job_phase{phase=~"Suspended|Succeeded|Failed"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of {{ $labels.namespace }}/{{ $labels.ddpjob }}, on {{ $labels.node }},
            takes {{ $value | printf "%.1f" }} times as long as the median rank.
          runbook_url: docs/alerts.md#ddpjobstraggler

      - alert: DDPJobPendingLong
        expr: |
          max by (namespace, ddpjob) (ddpjob_job_phase{phase=~"Pending|Restarting"}) == 1
          unless on (namespace, ddpjob) ddpjob_job_queued == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.ddpjob }} has waited for its pods for over 10 minutes."
          runbook_url: docs/alerts.md#ddpjobpendinglong

      - alert: DDPJobOperatorDown
        expr: absent(ddpjob_operator_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No ddpjob operator is leading, so no job starts or recovers.
          runbook_url: docs/alerts.md#ddpjoboperatordown
