# A Prometheus rule file. docs/how-to/cluster/respond-to-alerts.md is the runbook.
# A job's series move to another replica with the Lease, so each rule first takes their maximum.
groups:
  - name: laststep
    rules:
      - alert: LaststepCheckpointStale
        expr: |
          max by (namespace, training_job) (laststep_checkpoint_unsaved_seconds)
            > 3 * max by (namespace, training_job) (laststep_checkpoint_interval_seconds) + 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A running job has missed its checkpoints.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} has trained for
            {{ $value | humanizeDuration }} without a commit.
      - alert: LaststepSavesFailing
        expr: max by (namespace, training_job) (laststep_checkpoint_failing) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A running job cannot save.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} cannot save, so a preemption may
            lose its work. Its Saving condition says why.
      - alert: LaststepNotFinite
        # The value is the step of the last finite checkpoint, or -1 if there is none.
        expr: |
          (
            max by (namespace, training_job) (laststep_checkpoint_last_finite_step)
            or -(max by (namespace, training_job) (laststep_not_finite) == 1)
          ) unless on (namespace, training_job) laststep_phase{phase=~"Suspended|Succeeded"}
        labels: {severity: critical}
        annotations:
          summary: A job's weights or loss are NaN or infinite.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} has diverged.
            {{ if lt $value 0.0 }}It has no finite checkpoint.{{ else }}Roll it back to its last
            finite checkpoint, of step {{ printf "%.0f" $value }}.{{ end }}
      - alert: LaststepSaveTooSlowForNotice
        expr: |
          max by (namespace, training_job) (laststep_notice_needed_seconds)
            > max by (namespace, training_job) (laststep_notice_given_seconds)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A job needs a longer notice than its nodes give.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} needs
            {{ $value | humanizeDuration }} for two steps and a save.
      - alert: LaststepJobHung
        expr: increase(max by (namespace, training_job) (laststep_hangs_total)[30m:1m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The watchdog has ended a hung attempt.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} hung in the last 30 minutes. Its
            status has the ranks' stacks.
      - alert: LaststepJobCrashLooping
        # The first part finds a loop that is over before the first scrape, the second a job that
        # commits between its crashes and so never reaches maxFailures.
        expr: |
          (
            max by (namespace, training_job) (laststep_recent_failures) >= 3
            or increase(max by (namespace, training_job) (laststep_failures_total)[1h:1m]) > 2.5
          ) unless on (namespace, training_job) laststep_phase{phase=~"Suspended|Succeeded"}
        labels: {severity: warning}
        annotations:
          summary: A job keeps failing.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} has failed three times or more, in a
            row or within an hour.
      - alert: LaststepJobWaitingForCapacity
        expr: max by (namespace, training_job) (laststep_wait_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: A job has had no workers for an hour.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} has waited for
            {{ $value | humanizeDuration }}. Its WorkersReady condition says why.
      - alert: LaststepStoreDown
        expr: max by (namespace) (laststep_store_connected) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No replica of the operator reaches etcd.
          description: Training goes on, but no checkpoint is committed and no job can restart.
      - alert: LaststepOperatorDown
        expr: max by (namespace) (laststep_operator_leader) == 0 or absent(laststep_operator_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the operator acts, or none is scraped.
          description: Training and saves go on, but notices on nodes are missed and no job restarts.
