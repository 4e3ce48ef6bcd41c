# For `promtool test rules`.
rule_files: [../../charts/laststep/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: routine preemptions, a failover and a short outage of the store page nobody
    interval: 1m
    input_series:
      - {series: 'laststep_operator_leader{namespace="ops",pod="a"}', values: 1x50 stale}
      - {series: 'laststep_operator_leader{namespace="ops",pod="b"}', values: 0x52 1x70}
      - {series: 'laststep_store_connected{namespace="ops",pod="a"}', values: 1x30 0 0 1x17 stale}
      - {series: 'laststep_store_connected{namespace="ops",pod="b"}', values: 1x30 0 0 1x90}
      # Preempted at minute 10, and back after 25 minutes without capacity. Twice more later.
      - series: 'laststep_preemptions_total{namespace="ml",training_job="gpt"}'
        values: 0x9 1x49 2x9 3x50
      - series: 'laststep_wait_seconds{namespace="ml",training_job="gpt"}'
        values: _x10 0+60x24 stale _x24 20 stale _x8 20 stale
      - series: 'laststep_checkpoint_unsaved_seconds{namespace="ml",training_job="gpt"}'
        values: 0+60x9 stale _x24 0+60x9 0+60x9 0+60x4 0+60x9 0+60x9 0+60x9 0+60x9 0+60x9 0+60x9
      - series: 'laststep_checkpoint_interval_seconds{namespace="ml",training_job="gpt"}'
        values: 600x9 stale _x24 600x85
      # A sidecar is away as its node goes.
      - series: 'laststep_checkpoint_failing{namespace="ml",training_job="gpt"}'
        values: 0x8 1 stale _x24 0x23 1 0x8 1 0x50
      # One slow save.
      - series: 'laststep_notice_needed_seconds{namespace="ml",training_job="gpt"}'
        values: 40x9 stale _x24 40x9 130x9 40x65
      - {series: 'laststep_notice_given_seconds{namespace="ml",training_job="gpt"}', values: 120x120}
      # An old hang and old failures, which the new replica shows for the first time; and one more.
      - series: 'laststep_hangs_total{namespace="ml",training_job="gpt",pod="a"}'
        values: 1x50 stale
      - series: 'laststep_hangs_total{namespace="ml",training_job="gpt",pod="b"}'
        values: _x53 1x67
      - series: 'laststep_failures_total{namespace="ml",training_job="gpt",pod="a"}'
        values: 7x50 stale
      - series: 'laststep_failures_total{namespace="ml",training_job="gpt",pod="b"}'
        values: _x53 7x30 8x36
      - series: 'laststep_recent_failures{namespace="ml",training_job="gpt"}'
        values: 0x83 1x9 0x26
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[2h])
        eval_time: 2h
        exp_samples: []

  - name: a stale checkpoint, but not in a job that asked for no routine saves
    interval: 1m
    input_series:
      - &leader {series: 'laststep_operator_leader{namespace="ops"}', values: 1x120}
      - series: 'laststep_checkpoint_unsaved_seconds{namespace="ml",training_job="gpt"}'
        values: 0+60x60
      - series: 'laststep_checkpoint_interval_seconds{namespace="ml",training_job="gpt"}'
        values: 600x60
      - series: 'laststep_checkpoint_unsaved_seconds{namespace="ml",training_job="never"}'
        values: 9000+60x60
    alert_rule_test:
      - {eval_time: 50m, alertname: LaststepCheckpointStale}
      - eval_time: 51m
        alertname: LaststepCheckpointStale
        exp_alerts:
          - exp_labels: &warning {namespace: ml, training_job: gpt, severity: warning}
            exp_annotations:
              summary: A running job has missed its checkpoints.
              description: ml/gpt has trained for 51m 0s without a commit.

  - name: saves that fail
    interval: 1m
    input_series:
      - *leader
      - series: 'laststep_checkpoint_failing{namespace="ml",training_job="gpt"}'
        values: 0x4 1x14 0x9
    alert_rule_test:
      - {eval_time: 14m, alertname: LaststepSavesFailing}
      - eval_time: 15m
        alertname: LaststepSavesFailing
        exp_alerts:
          - exp_labels: {namespace: ml, training_job: gpt, severity: critical}
            exp_annotations:
              summary: A running job cannot save.
              description: >-
                ml/gpt cannot save, so a preemption may lose its work. Its Saving condition says
                why.
      - {eval_time: 20m, alertname: LaststepSavesFailing}

  - name: a job that diverges and is rolled back, and one with no finite checkpoint
    interval: 1m
    input_series:
      - *leader
      - {series: 'laststep_not_finite{namespace="ml",training_job="gpt"}', values: _x5 1x4 0x9}
      - series: 'laststep_checkpoint_last_finite_step{namespace="ml",training_job="gpt"}'
        values: _x5 1200000x4 stale
      - {series: 'laststep_not_finite{namespace="ml",training_job="new"}', values: _x12 1x4}
    alert_rule_test:
      - {eval_time: 4m, alertname: LaststepNotFinite}
      - eval_time: 5m
        alertname: LaststepNotFinite
        exp_alerts:
          - exp_labels: {namespace: ml, training_job: gpt, severity: critical}
            exp_annotations:
              summary: A job's weights or loss are NaN or infinite.
              description: >-
                ml/gpt has diverged. Roll it back to its last finite checkpoint, of step 1200000.
      - {eval_time: 11m, alertname: LaststepNotFinite}
      - eval_time: 12m
        alertname: LaststepNotFinite
        exp_alerts:
          - exp_labels: {namespace: ml, training_job: new, severity: critical}
            exp_annotations:
              summary: A job's weights or loss are NaN or infinite.
              description: ml/new has diverged. It has no finite checkpoint.

  - name: a save too slow for the notice
    interval: 1m
    input_series:
      - *leader
      - {series: 'laststep_notice_needed_seconds{namespace="ml",training_job="gpt"}', values: 45x40}
      - {series: 'laststep_notice_given_seconds{namespace="ml",training_job="gpt"}', values: 30x40}
    alert_rule_test:
      - eval_time: 30m
        alertname: LaststepSaveTooSlowForNotice
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: A job needs a longer notice than its nodes give.
              description: ml/gpt needs 45s for two steps and a save.

  - name: a hang, even one that is counted while the replicas change
    interval: 1m
    input_series:
      - *leader
      - series: 'laststep_hangs_total{namespace="ml",training_job="gpt",pod="a"}'
        values: 0x9 stale
      - series: 'laststep_hangs_total{namespace="ml",training_job="gpt",pod="b"}'
        values: _x11 1x50
    alert_rule_test:
      - eval_time: 12m
        alertname: LaststepJobHung
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: The watchdog has ended a hung attempt.
              description: ml/gpt hung in the last 30 minutes. Its status has the ranks' stacks.
      - {eval_time: 45m, alertname: LaststepJobHung}

  - name: crash loops, quick and slow, until someone suspends the job
    interval: 1m
    input_series:
      - *leader
      - {series: 'laststep_recent_failures{namespace="ml",training_job="quick"}', values: 3x60}
      - series: 'laststep_phase{namespace="ml",training_job="quick",phase="Suspended"}'
        values: _x30 1x30
      - series: 'laststep_failures_total{namespace="ml",training_job="slow"}'
        values: 0x14 1x14 2x14 3x15
    alert_rule_test:
      - eval_time: 29m
        alertname: LaststepJobCrashLooping
        exp_alerts:
          - exp_labels: {namespace: ml, training_job: quick, severity: warning}
            exp_annotations:
              summary: A job keeps failing.
              description: ml/quick has failed three times or more, in a row or within an hour.
      - {eval_time: 44m, alertname: LaststepJobCrashLooping}
      - eval_time: 45m
        alertname: LaststepJobCrashLooping
        exp_alerts:
          - exp_labels: {namespace: ml, training_job: slow, severity: warning}
            exp_annotations:
              summary: A job keeps failing.
              description: ml/slow has failed three times or more, in a row or within an hour.

  - name: a long wait for capacity
    interval: 1m
    input_series:
      - *leader
      - {series: 'laststep_wait_seconds{namespace="ml",training_job="gpt"}', values: 0+60x70}
    alert_rule_test:
      - {eval_time: 60m, alertname: LaststepJobWaitingForCapacity}
      - eval_time: 61m
        alertname: LaststepJobWaitingForCapacity
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: A job has had no workers for an hour.
              description: ml/gpt has waited for 1h 1m 0s. Its WorkersReady condition says why.

  - name: the store is down once no replica reaches it
    interval: 1m
    input_series:
      - *leader
      - {series: 'laststep_store_connected{namespace="ops",pod="a"}', values: 0x20}
      - {series: 'laststep_store_connected{namespace="ops",pod="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 12m, alertname: LaststepStoreDown}
      - eval_time: 13m
        alertname: LaststepStoreDown
        exp_alerts:
          - exp_labels: {namespace: ops, severity: critical}
            exp_annotations:
              summary: No replica of the operator reaches etcd.
              description: Training goes on, but no checkpoint is committed and no job can restart.

  - name: the operator has no leader, and then no replica
    interval: 1m
    input_series:
      - {series: 'laststep_operator_leader{namespace="ops"}', values: 1x4 0x9 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: LaststepOperatorDown}
      - eval_time: 10m
        alertname: LaststepOperatorDown
        exp_alerts:
          - exp_labels: {namespace: ops, severity: critical}
            exp_annotations: &down
              summary: No replica of the operator acts, or none is scraped.
              description: >-
                Training and saves go on, but notices on nodes are missed and no job restarts.
      - eval_time: 20m
        alertname: LaststepOperatorDown
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *down}]
