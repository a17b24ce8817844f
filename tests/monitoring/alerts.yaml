# For `promtool test rules`. A value lasts one minute. Only the jobs under exp_alerts may fire.
rule_files: [../../charts/ddpjob/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a job is stalled when all its nodes are idle
    interval: 1m
    input_series:
      - {series: 'ddpjob_idle_seconds{namespace="ml", ddpjob="stuck", pod="a"}', values: 0+60x10 0x5}
      - {series: 'ddpjob_idle_seconds{namespace="ml", ddpjob="stuck", pod="b"}', values: 5+60x10 0x5}
      - {series: 'ddpjob_idle_seconds{namespace="ml", ddpjob="evaluating", pod="a"}', values: 0x15}
      - {series: 'ddpjob_idle_seconds{namespace="ml", ddpjob="evaluating", pod="b"}', values: 0+60x15}
      - {series: 'ddpjob_idle_seconds{namespace="ml", ddpjob="finished", pod="a"}', values: 0+60x15}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="stuck", phase="Failed"}', values: 0x15}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="finished", phase="Failed"}', values: 1x15}
    alert_rule_test:
      - {alertname: DDPJobStalled, eval_time: 5m, exp_alerts: []}
      - alertname: DDPJobStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, ddpjob: stuck}
            exp_annotations:
              summary: ml/stuck has made no progress for 8m 0s.
              runbook_url: docs/alerts.md#ddpjobstalled
      - {alertname: DDPJobStalled, eval_time: 12m, exp_alerts: []}  # it moves again

  - name: faults add up over reasons, and planned stops are none
    interval: 1m
    input_series:
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="shaky", reason="WorkerCrashed"}', values: 0 0 1 1 2x40}
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="shaky", reason="Preempted"}', values: 0x7 1x40}
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="resized", reason="Resizing"}', values: 0+1x45}
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="resized", reason="Suspending"}', values: 0+1x45}
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="resized", reason="PodLeaving"}', values: 0+1x45}
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="shaky-long-ago", reason="Hung"}', values: 9x45}
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="finished", reason="Hung"}', values: 0 1 2 3x40}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="finished", phase="Failed"}', values: 0 0 0 1x40}
    alert_rule_test:
      - {alertname: DDPJobRestartingOften, eval_time: 7m, exp_alerts: []}
      - alertname: DDPJobRestartingOften
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, ddpjob: shaky}
            exp_annotations:
              summary: ml/shaky has had 3 faults in 30 minutes.
              runbook_url: docs/alerts.md#ddpjobrestartingoften
      - {alertname: DDPJobRestartingOften, eval_time: 35m, exp_alerts: []}  # the first two are out of the window

  - name: faults count once through a change of leader, and not for a new job of the same name
    interval: 1m
    input_series:
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="shaky", reason="Hung", pod="old"}', values: 0 1 2 stale}
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="shaky", reason="Hung", pod="new"}', values: _ _ 2 2 2 3x5}
      - {series: 'ddpjob_restarts_total{namespace="ml", ddpjob="applied-again", reason="Hung", pod="new"}', values: 5 5 stale 0x7}
    alert_rule_test:
      - {alertname: DDPJobRestartingOften, eval_time: 4m, exp_alerts: []}
      - alertname: DDPJobRestartingOften
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, ddpjob: shaky}
            exp_annotations:
              summary: ml/shaky has had 3 faults in 30 minutes.
              runbook_url: docs/alerts.md#ddpjobrestartingoften

  - name: a checkpoint is stale by the job's own interval
    interval: 1m
    input_series:
      - {series: 'ddpjob_checkpoint_age_seconds{namespace="ml", ddpjob="disk-full"}', values: 0+60x30 0x5}
      - {series: 'ddpjob_checkpoint_interval_seconds{namespace="ml", ddpjob="disk-full"}', values: 300x35}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="disk-full", phase="Running"}', values: 1x35}
      - {series: 'ddpjob_checkpoint_age_seconds{namespace="ml", ddpjob="hourly"}', values: 0+60x35}
      - {series: 'ddpjob_checkpoint_interval_seconds{namespace="ml", ddpjob="hourly"}', values: 3600x35}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="hourly", phase="Running"}', values: 1x35}
      - {series: 'ddpjob_checkpoint_age_seconds{namespace="ml", ddpjob="not-by-time"}', values: 0+60x35}
      - {series: 'ddpjob_checkpoint_interval_seconds{namespace="ml", ddpjob="not-by-time"}', values: 0x35}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="not-by-time", phase="Running"}', values: 1x35}
      - {series: 'ddpjob_checkpoint_age_seconds{namespace="ml", ddpjob="suspended"}', values: 9000x35}
      - {series: 'ddpjob_checkpoint_interval_seconds{namespace="ml", ddpjob="suspended"}', values: 300x35}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="suspended", phase="Running"}', values: 0x35}
    alert_rule_test:
      - {alertname: DDPJobCheckpointStale, eval_time: 20m, exp_alerts: []}
      - alertname: DDPJobCheckpointStale
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, ddpjob: disk-full}
            exp_annotations:
              summary: ml/disk-full has had no checkpoint for 25m 0s.
              runbook_url: docs/alerts.md#ddpjobcheckpointstale
      - {alertname: DDPJobCheckpointStale, eval_time: 32m, exp_alerts: []}  # a commit went through

  - name: a loss that stays NaN or infinite on any node fires, until the job has finished
    interval: 1m
    input_series:
      - {series: 'ddpjob_reported{namespace="ml", ddpjob="diverged", name="loss", pod="a"}', values: 1x10}
      - {series: 'ddpjob_reported{namespace="ml", ddpjob="diverged", name="loss", pod="b"}', values: 1 1 NaN NaN NaN NaN NaN NaN}
      - {series: 'ddpjob_reported{namespace="ml", ddpjob="above", name="train/loss"}', values: 1 1 Inf Inf Inf Inf 1 1}
      - {series: 'ddpjob_reported{namespace="ml", ddpjob="below", name="val_loss"}', values: 1 1 -Inf -Inf -Inf -Inf 1 1}
      - {series: 'ddpjob_reported{namespace="ml", ddpjob="one-overflow", name="loss"}', values: 1 1 1 1 1 Inf 1 1}
      - {series: 'ddpjob_reported{namespace="ml", ddpjob="healthy", name="loss"}', values: 1e308 0 -1 1e308 1e308 1e308 1e308 1e308}
      - {series: 'ddpjob_reported{namespace="ml", ddpjob="healthy", name="loss_scale"}', values: Inf Inf Inf Inf Inf Inf Inf Inf}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="diverged", phase="Succeeded"}', values: 0x6 1x3}
    alert_rule_test:
      - {alertname: DDPJobLossNotFinite, eval_time: 3m, exp_alerts: []}
      - alertname: DDPJobLossNotFinite
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, ddpjob: diverged, name: loss}
            exp_annotations:
              summary: ml/diverged reports a loss that is NaN or infinite.
              runbook_url: docs/alerts.md#ddpjoblossnotfinite
          - exp_labels: {severity: warning, namespace: ml, ddpjob: above, name: train/loss}
            exp_annotations:
              summary: ml/above reports a train/loss that is NaN or infinite.
              runbook_url: docs/alerts.md#ddpjoblossnotfinite
          - exp_labels: {severity: warning, namespace: ml, ddpjob: below, name: val_loss}
            exp_annotations:
              summary: ml/below reports a val_loss that is NaN or infinite.
              runbook_url: docs/alerts.md#ddpjoblossnotfinite
      - {alertname: DDPJobLossNotFinite, eval_time: 7m, exp_alerts: []}

  - name: a straggler fires when it lasts, also through a change of leader
    interval: 1m
    input_series:
      - {series: 'ddpjob_straggler_slowdown_ratio{namespace="ml", ddpjob="slow", rank="3", node="gpu-7", pod="old"}', values: 1.84x5 stale}
      - {series: 'ddpjob_straggler_slowdown_ratio{namespace="ml", ddpjob="slow", rank="3", node="gpu-7", pod="new"}', values: _x6 1.84x8 stale}
      - {series: 'ddpjob_straggler_slowdown_ratio{namespace="ml", ddpjob="brief", rank="1", node="gpu-2"}', values: 2x8 stale}
      - {series: 'ddpjob_straggler_slowdown_ratio{namespace="ml", ddpjob="finished", rank="1", node="gpu-2"}', values: 2x20}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="finished", phase="Succeeded"}', values: 1x20}
    alert_rule_test:
      - {alertname: DDPJobStraggler, eval_time: 9m, exp_alerts: []}
      - alertname: DDPJobStraggler
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, ddpjob: slow, rank: "3", node: gpu-7}
            exp_annotations:
              summary: Rank 3 of ml/slow, on gpu-7, takes 1.8 times as long as the median rank.
              runbook_url: docs/alerts.md#ddpjobstraggler
      - {alertname: DDPJobStraggler, eval_time: 16m, exp_alerts: []}

  - name: a long wait for pods fires, also after a fault, but not in a queue
    interval: 1m
    input_series:
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="no-gpus", phase="Pending"}', values: 1x12 0x5}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="no-gpus", phase="Restarting"}', values: 0x17}
      - {series: 'ddpjob_job_queued{namespace="ml", ddpjob="no-gpus"}', values: 0x17}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="lost-node", phase="Restarting"}', values: 1x12 0x5}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="queued", phase="Pending"}', values: 1x17}
      - {series: 'ddpjob_job_queued{namespace="ml", ddpjob="queued"}', values: 1x17}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="training", phase="Pending"}', values: 1x3 0x14}
      - {series: 'ddpjob_job_phase{namespace="ml", ddpjob="training", phase="Running"}', values: 0x3 1x14}
    alert_rule_test:
      - {alertname: DDPJobPendingLong, eval_time: 9m, exp_alerts: []}
      - alertname: DDPJobPendingLong
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, ddpjob: no-gpus}
            exp_annotations:
              summary: ml/no-gpus has waited for its pods for over 10 minutes.
              runbook_url: docs/alerts.md#ddpjobpendinglong
          - exp_labels: {severity: warning, namespace: ml, ddpjob: lost-node}
            exp_annotations:
              summary: ml/lost-node has waited for its pods for over 10 minutes.
              runbook_url: docs/alerts.md#ddpjobpendinglong
      - {alertname: DDPJobPendingLong, eval_time: 14m, exp_alerts: []}

  - name: the operator is down when no replica leads
    interval: 1m
    input_series:
      - {series: 'ddpjob_operator_leader{pod="a"}', values: 1x3 stale}
      - {series: 'ddpjob_operator_leader{pod="b"}', values: 0x4 1x4 0x4 stale}
    alert_rule_test:
      - {alertname: DDPJobOperatorDown, eval_time: 3m, exp_alerts: []}
      - {alertname: DDPJobOperatorDown, eval_time: 4m, exp_alerts: []}  # between two leaders
      - {alertname: DDPJobOperatorDown, eval_time: 9m, exp_alerts: []}
      - alertname: DDPJobOperatorDown
        eval_time: 13m  # only a standby
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No ddpjob operator is leading, so no job starts or recovers.
              runbook_url: docs/alerts.md#ddpjoboperatordown
      - alertname: DDPJobOperatorDown
        eval_time: 20m  # no replica
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No ddpjob operator is leading, so no job starts or recovers.
              runbook_url: docs/alerts.md#ddpjoboperatordown
