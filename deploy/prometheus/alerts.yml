# Each alert has an entry in docs/runbook.md and a case in alerts_test.yml.
#
# A worker's own metrics are summed. The model's are the same on every worker, so the largest is
# taken; and with delta(), since they step back, and not to zero, when a worker loads a snapshot.
groups:
  - name: streamlogit-recording
    rules:
      - record: detector:streamlogit_records:rate5m
        expr: >
          sum by (detector) (
            rate(streamlogit_events_total[5m])
            or rate(streamlogit_dead_letters_total[5m])
          )
      - record: detector:streamlogit_model_events:delta10m
        expr: max by (detector) (delta(streamlogit_model_events_total[10m])) >= 0
      - record: detector:streamlogit_flags:ratio10m
        expr: >
          max by (detector) (delta(streamlogit_model_flags_total[10m]))
          / (detector:streamlogit_model_events:delta10m >= 100)
          and max by (detector) (streamlogit_model_ready) == 1
      - record: detector_field:streamlogit_missing_values:ratio10m
        expr: >
          max by (detector, field) (delta(streamlogit_missing_values_total[10m]))
          / on (detector) group_left () (detector:streamlogit_model_events:delta10m >= 100)
      - record: detector_le:streamlogit_score:ratio10m
        expr: >
          max by (detector, le) (delta(streamlogit_score_bucket[10m]))
          / on (detector) group_left () (detector:streamlogit_model_events:delta10m >= 100)
          and on (detector) max by (detector) (streamlogit_model_ready) == 1
      - record: detector:streamlogit_log_loss:max
        expr: max by (detector) (streamlogit_log_loss >= 0)
      - record: detector_outcome:streamlogit_labels:delta1h
        expr: clamp_min(max by (detector, outcome) (delta(streamlogit_labels_total[1h])), 0)
      - record: detector:streamlogit_labels_received:delta1h
        expr: >
          sum by (detector) (
            detector_outcome:streamlogit_labels:delta1h{outcome!~"assumed|blocked|unknown|superseded|unobserved"}
          )
      - record: detector:streamlogit_labels_unmatched:delta1h
        expr: >
          sum by (detector) (detector_outcome:streamlogit_labels:delta1h{outcome=~"expired|unknown"})
          + max by (detector) (delta(streamlogit_labels_pending[1h]))

  - name: streamlogit-service
    rules:
      # Its own series keeps it firing after the workers' series have aged out. To retire a
      # detector, add its name to both `detector!~` matchers.
      - alert: StreamlogitDown
        expr: >
          max by (detector) (
            max_over_time(streamlogit_ready{detector!~"retired"}[1d])
            or ALERTS{alertname="StreamlogitDown", alertstate="firing", detector!~"retired"}
          )
          unless max by (detector) (streamlogit_ready) == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.detector }} has no ready worker"

      - alert: StreamlogitStalled
        expr: >
          sum by (detector) (streamlogit_consumer_lag_records{topic="events"}) > 0
          and detector:streamlogit_records:rate5m == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.detector }} has events waiting and decides none"

      - alert: StreamlogitLagging
        expr: >
          sum by (detector) (streamlogit_consumer_lag_records{topic="events"})
          / (detector:streamlogit_records:rate5m > 0) > 60
          and sum by (detector) (streamlogit_consumer_lag_records{topic="events"}) > 100
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.detector }} is more than a minute behind"

      - alert: StreamlogitSlow
        expr: >
          histogram_quantile(
            0.99, sum by (detector, le) (rate(streamlogit_decision_latency_seconds_bucket[5m]))
          ) > 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.detector }} takes more than a second over 1% of its decisions"

      - alert: StreamlogitDeadLetters
        expr: >
          sum by (detector) (rate(streamlogit_dead_letters_total[5m]))
          / detector:streamlogit_records:rate5m > 0.01
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.detector }} cannot read more than 1% of its records"

      - alert: StreamlogitRecordsLost
        expr: >
          sum by (detector) (
            streamlogit_lost_records_total
            - (streamlogit_lost_records_total offset 1h or 0 * streamlogit_lost_records_total)
            > 0
          )
        labels: {severity: ticket}
        annotations:
          summary: "Retention removed records before {{ $labels.detector }} read them"

      - alert: StreamlogitPartitionUnreadable
        expr: max by (detector) (streamlogit_unreadable_partitions) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.detector }} cannot read a partition"

      - alert: StreamlogitSourceReset
        expr: >
          sum by (detector) (
            streamlogit_source_resets_total
            - (streamlogit_source_resets_total offset 1h or 0 * streamlogit_source_resets_total)
            > 0
          )
        labels: {severity: ticket}
        annotations:
          summary: "A source topic of {{ $labels.detector }} was recreated or truncated"

      - alert: StreamlogitSnapshotStale
        expr: max by (detector) (streamlogit_unsaved_seconds) > 1800
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.detector }} has saved no snapshot for half an hour"

      - alert: StreamlogitWorkersDiverged
        expr: max by (detector) (streamlogit_diverged) == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "A worker of {{ $labels.detector }} has a model that differs from the published"

  - name: streamlogit-requests
    rules:
      - alert: StreamlogitRequestsFailing
        expr: >
          sum by (detector) (rate(streamlogit_requests_total{status=~"400|401|413|429|5.."}[5m]))
          > 0.05 * sum by (detector) (rate(streamlogit_requests_total[5m]))
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.detector }} fail"

      - alert: StreamlogitRepliesUnrecorded
        expr: >
          sum by (detector) (rate(streamlogit_unrecorded_decisions_total[5m]))
          > 0.05 * sum by (detector) (rate(streamlogit_requests_total[5m]))
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Over 5% of the replies of {{ $labels.detector }} reach server.timeout"

      - alert: StreamlogitEventsUnlogged
        expr: sum by (detector) (increase(streamlogit_unlogged_events_total[1h])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.detector }} answered events that it could not log"

  - name: streamlogit-model
    rules:
      - alert: StreamlogitGuardTripped
        expr: max by (detector) (streamlogit_guard_tripped) == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.detector }} began to flag most traffic, and has stopped learning"

      - alert: StreamlogitFlagRateJump
        expr: >
          detector:streamlogit_flags:ratio10m
          > 3 * avg_over_time(detector:streamlogit_flags:ratio10m[1d] offset 1h)
          and detector:streamlogit_flags:ratio10m * detector:streamlogit_model_events:delta10m > 20
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.detector }} flags over three times its usual fraction"

      - alert: StreamlogitFlagRateFalling
        expr: >
          avg_over_time(detector:streamlogit_flags:ratio10m[6h])
          < avg_over_time(detector:streamlogit_flags:ratio10m[1w] offset 6h) / 3
          and avg_over_time(detector:streamlogit_flags:ratio10m[1w] offset 6h)
          * 36 * avg_over_time(detector:streamlogit_model_events:delta10m[6h]) > 20
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.detector }} flags under a third of its usual fraction"

      - alert: StreamlogitRuleSurge
        expr: >
          max by (detector, rule) (delta(streamlogit_rule_hits_total[10m]))
          > 10 * max by (detector, rule) (delta(streamlogit_rule_hits_total[1d] offset 1h)) / 144 + 50
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "The rule {{ $labels.rule }} of {{ $labels.detector }} matches ten times as often"

      - alert: StreamlogitLearningStopped
        expr: >
          (
            max by (detector) (delta(streamlogit_examples_learned_total[1d])) == 0
            and max by (detector) (streamlogit_examples_learned_total offset 1d)
            or max by (detector) (streamlogit_silence_lag_seconds) > 86400
            and max by (detector) (streamlogit_silence{state="paused"}) == 1
          )
          and max by (detector) (delta(streamlogit_model_events_total[1d])) >= 1000
          unless max by (detector) (streamlogit_frozen) == 1
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.detector }} decides events, and has not learned from them for a day"

      - alert: StreamlogitFrozen
        expr: >
          max by (detector) (streamlogit_frozen) == 1
          and max by (detector) (streamlogit_frozen offset 6h) == 1
          and min by (detector) (min_over_time(streamlogit_frozen[6h])) == 1
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.detector }} has been frozen for six hours"

      - alert: StreamlogitLossRising
        expr: >
          avg_over_time(detector:streamlogit_log_loss:max[1h])
          > 2 * avg_over_time(detector:streamlogit_log_loss:max[1w] offset 3h)
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.detector }} has twice its usual log loss"

      - alert: StreamlogitScoreDrift
        expr: >
          max by (detector) (abs(
            detector_le:streamlogit_score:ratio10m
            - avg_over_time(detector_le:streamlogit_score:ratio10m[1d] offset 1h)
          )) > 0.25
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "The scores of {{ $labels.detector }} have shifted"

      - alert: StreamlogitFieldMissing
        expr: >
          detector_field:streamlogit_missing_values:ratio10m
          - avg_over_time(detector_field:streamlogit_missing_values:ratio10m[1d] offset 1h) > 0.2
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.field }} is missing from more events of {{ $labels.detector }}"

      - alert: StreamlogitFieldNeverPresent
        expr: >
          max by (detector, field) (streamlogit_missing_values_total)
          >= on (detector) group_left () (max by (detector) (streamlogit_model_events_total) >= 1000)
          or min_over_time(detector_field:streamlogit_missing_values:ratio10m[1d]) > 0.9999
          and count_over_time(detector_field:streamlogit_missing_values:ratio10m[1d]) >= 60
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "No event of {{ $labels.detector }} has the field {{ $labels.field }}"

      - alert: StreamlogitIdsMissing
        expr: >
          max by (detector) (delta(streamlogit_missing_ids_total[10m]))
          / (detector:streamlogit_model_events:delta10m >= 100) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Over 5% of the events of {{ $labels.detector }} have no id"

      - alert: StreamlogitLabelsStopped
        expr: >
          max_over_time(detector:streamlogit_labels_received:delta1h[1d]) == 0
          and avg_over_time(detector:streamlogit_labels_received:delta1h[4w] offset 1d) > 0.25
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.detector }} has had no label for a day"

      - alert: StreamlogitLabelSurge
        expr: >
          detector:streamlogit_labels_received:delta1h
          > 3 * max_over_time(detector:streamlogit_labels_received:delta1h[8d] offset 3h) + 100
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.detector }} has had three times the labels of its busiest hour"

      - alert: StreamlogitLabelsUnmatched
        expr: >
          detector:streamlogit_labels_unmatched:delta1h > 10
          and detector:streamlogit_labels_unmatched:delta1h
          > 0.25 * detector:streamlogit_labels_received:delta1h
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "Over a quarter of the labels for {{ $labels.detector }} find no event"
