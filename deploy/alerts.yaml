# Prometheus alert rules for `weighbridge serve --metrics-listen`.
groups:
  - name: weighbridge
    rules:
      - alert: WeightsWrong
        expr: weighbridge_engine_failing == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.engine }} holds wrong weights"
          description: "It has an open incident. `weighbridge incidents` has the findings and the requests."

      - alert: WeightsWereWrong
        # A failure that a later update mended between two scrapes still served wrong answers.
        expr: sum by (instance, engine) (increase(weighbridge_checks_total{verdict="fail"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.engine }} failed a check in the last 15 minutes"

      - alert: EnginePoisoned
        expr: weighbridge_engine_poisoned == 1
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.engine }} was reset, and neither reloaded nor restored"
          description: "Run `weighbridge restore`, or reload its weights and compare."

      - alert: NoRecentGoodCheck
        expr: weighbridge_last_good_check_age_seconds > 3600
        labels: { severity: warning }
        annotations:
          summary: "No check of {{ $labels.engine }} has passed for an hour"

      - alert: GuardedButUnverified
        expr: weighbridge_engine_guarded == 1 and weighbridge_engine_verified == 0 and weighbridge_engine_failing == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.engine }} is guarded, and not known to be right. `weighbridge status` says why"

      - alert: UpdatesUnverified
        expr: increase(weighbridge_unverified_updates_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.engine }} takes updates faster than they can be verified"

      - alert: EngineLagging
        expr: weighbridge_engine_lag_seconds > 300
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.engine }} has been behind its run for five minutes"

      - alert: LongQuarantine
        expr: weighbridge_engine_quarantined == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.engine }} has been out of service for ten minutes"

      - alert: RepairNeedsHelp
        expr: sum by (instance, engine) (increase(weighbridge_repairs_total{outcome!="repaired"}[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.engine }} could not be repaired. Its incident says why, or which tensors to send again"

      - alert: WebhookBehind
        expr: weighbridge_webhook_backlog > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The webhook's receiver is not taking incidents"

      - alert: RanksMissing
        expr: weighbridge_engine_ranks_connected < weighbridge_engine_ranks
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.engine }} has ranks that are not attached, so no check of it can pass"

      - alert: StoreFailing
        expr: increase(weighbridge_store_failures_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The daemon cannot write its store; its disk may be full"

      - alert: DaemonDown
        expr: up{job="weighbridge"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The Weighbridge daemon does not answer, so nothing is being checked"
