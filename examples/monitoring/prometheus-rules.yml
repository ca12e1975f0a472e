# Alert rules for the metrics of `otel-rl-trace watch`. Name this file under `rule_files` in prometheus.yml.
groups:
  - name: otel-rl-trace
    rules:
      - alert: RlCriticalDiagnosis
        expr: rl_diagnoses_active{severity="critical"} > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.code }}: `otel-rl-trace stuck` names the cause."
      - alert: RlWarningDiagnosis
        expr: rl_diagnoses_active{severity="warning"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.code }}: `otel-rl-trace report` has the evidence and the advice."
      - alert: RlRunSilent
        expr: rl_trace_silence_seconds > 300
        labels:
          severity: critical
        annotations:
          summary: "The run has written nothing for {{ $value | humanizeDuration }}, and did not close."
      - alert: RlRolloutsFailing
        expr: >
          sum without (status) (rate(rl_rollouts_total{status=~"failed|lost"}[15m]))
          / sum without (status) (rate(rl_rollouts_total[15m])) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the rollouts fail or are lost."
      - alert: RlTraceLosingEvents
        expr: increase(rl_trace_losses_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The trace is losing events ({{ $labels.cause }}), so its figures may be off."
      - alert: RlAlertsNotDelivered
        expr: increase(rl_alerts_lost_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "`watch` has given up on alerts to a {{ $labels.receiver }}."
      - alert: RlWatchStalled
        expr: time() - rl_watch_last_look_seconds > 600
        labels:
          severity: warning
        annotations:
          summary: "`watch` has not been able to read the files for {{ $value | humanizeDuration }}."
