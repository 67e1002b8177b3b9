# promtool test rules deploy/prometheus/alerts_test.yml
#
# In each case the detector "bad" goes wrong, and "good", which comes close, stays quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: no worker is ready, or all have vanished
    interval: 1m
    input_series:
      - {series: 'streamlogit_ready{detector="bad",instance="a"}', values: 1x5 0x10}
      - {series: 'streamlogit_ready{detector="gone",instance="b"}', values: 1x5 stale}
      - {series: 'streamlogit_ready{detector="good",instance="c"}', values: 1x5 0x10}
      - {series: 'streamlogit_ready{detector="good",instance="d"}', values: 1x15}
    alert_rule_test:
      - alertname: StreamlogitDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: &page {detector: bad, severity: page}
            exp_annotations: {summary: bad has no ready worker}
          - exp_labels: {detector: gone, severity: page}
            exp_annotations: {summary: gone has no ready worker}

  - name: a stall, and an idle detector whose labels wait for their time
    interval: 1m
    input_series:
      - {series: 'streamlogit_events_total{detector="bad"}', values: 0+60x5 300x15}
      - {series: 'streamlogit_consumer_lag_records{detector="bad",topic="events"}', values: 9x20}
      - {series: 'streamlogit_events_total{detector="good"}', values: 300x20}
      - {series: 'streamlogit_consumer_lag_records{detector="good",topic="events"}', values: 0x20}
      - {series: 'streamlogit_consumer_lag_records{detector="good",topic="labels"}', values: 9x20}
    alert_rule_test:
      - alertname: StreamlogitStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: *page
            exp_annotations: {summary: bad has events waiting and decides none}

  - name: the same lag is 100 seconds for one detector and one second for another
    interval: 1m
    input_series:
      - {series: 'streamlogit_events_total{detector="bad"}', values: 0+600x20}
      - {series: 'streamlogit_consumer_lag_records{detector="bad",topic="events"}', values: 1e3x20}
      - {series: 'streamlogit_events_total{detector="good"}', values: 0+60000x20}
      - {series: 'streamlogit_consumer_lag_records{detector="good",topic="events"}', values: 1e3x20}
    alert_rule_test:
      - alertname: StreamlogitLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: *page
            exp_annotations: {summary: bad is more than a minute behind}

  - name: slow decisions
    interval: 1m
    input_series:
      - series: streamlogit_decision_latency_seconds_bucket{detector="bad",le="1.0"}
        values: 0+950x20
      - series: streamlogit_decision_latency_seconds_bucket{detector="good",le="1.0"}
        values: 0+995x20
      - series: streamlogit_decision_latency_seconds_bucket{detector="bad",le="2.5"}
        values: 0+1000x20
      - series: streamlogit_decision_latency_seconds_bucket{detector="good",le="2.5"}
        values: 0+1000x20
      - series: streamlogit_decision_latency_seconds_bucket{detector="bad",le="+Inf"}
        values: 0+1000x20
      - series: streamlogit_decision_latency_seconds_bucket{detector="good",le="+Inf"}
        values: 0+1000x20
    alert_rule_test:
      - alertname: StreamlogitSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: &ticket {detector: bad, severity: ticket}
            exp_annotations: {summary: bad takes more than a second over 1% of its decisions}

  - name: every record is a dead letter, which is no stall
    interval: 1m
    input_series:
      - {series: 'streamlogit_events_total{detector="bad"}', values: 0x20}
      - {series: 'streamlogit_dead_letters_total{detector="bad",cause="malformed"}', values: 0+9x20}
      - {series: 'streamlogit_consumer_lag_records{detector="bad",topic="events"}', values: 9x20}
      - {series: 'streamlogit_events_total{detector="good"}', values: 0+1000x20}
      - {series: 'streamlogit_dead_letters_total{detector="good",cause="malformed"}', values: 0+9x20}
    alert_rule_test:
      - alertname: StreamlogitDeadLetters
        eval_time: 20m
        exp_alerts:
          - exp_labels: *page
            exp_annotations: {summary: bad cannot read more than 1% of its records}
      - {alertname: StreamlogitStalled, eval_time: 20m, exp_alerts: []}

  - name: a gap that is found at start-up, before the first scrape
    interval: 1m
    input_series:
      - {series: 'streamlogit_lost_records_total{detector="bad"}', values: 500x90}
      - {series: 'streamlogit_lost_records_total{detector="good"}', values: 0x90}
    alert_rule_test:
      - alertname: StreamlogitRecordsLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: Retention removed records before bad read them}
      - {alertname: StreamlogitRecordsLost, eval_time: 80m, exp_alerts: []}

  - name: requests fail, time out and are not logged
    interval: 1m
    input_series:
      - {series: 'streamlogit_requests_total{detector="bad",status="200"}', values: 0+900x15}
      - {series: 'streamlogit_requests_total{detector="bad",status="429"}', values: 0+100x15}
      - {series: 'streamlogit_requests_total{detector="good",status="200"}', values: 0+960x15}
      - {series: 'streamlogit_requests_total{detector="good",status="400"}', values: 0+40x15}
      - {series: 'streamlogit_unrecorded_decisions_total{detector="bad"}', values: 0+100x15}
      - {series: 'streamlogit_unrecorded_decisions_total{detector="good"}', values: 0+40x15}
      - {series: 'streamlogit_unlogged_events_total{detector="bad"}', values: 0x5 3x10}
      - {series: 'streamlogit_unlogged_events_total{detector="good"}', values: 0x15}
    alert_rule_test:
      - alertname: StreamlogitRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {detector: bad, severity: page}
            exp_annotations: {summary: Over 5% of the requests to bad fail}
      - alertname: StreamlogitRepliesUnrecorded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {detector: bad, severity: page}
            exp_annotations: {summary: Over 5% of the replies of bad reach server.timeout}
      - alertname: StreamlogitEventsUnlogged
        eval_time: 15m
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: bad answered events that it could not log}

  - name: a stale snapshot
    interval: 1m
    input_series:
      - {series: 'streamlogit_unsaved_seconds{detector="bad"}', values: 0+60x40}
      - {series: 'streamlogit_unsaved_seconds{detector="good"}', values: 290x40}
    alert_rule_test:
      - alertname: StreamlogitSnapshotStale
        eval_time: 40m
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: bad has saved no snapshot for half an hour}

  - name: one worker stays diverged, and another heals
    interval: 1m
    input_series:
      - {series: 'streamlogit_diverged{detector="bad",instance="a"}', values: 0x15}
      - {series: 'streamlogit_diverged{detector="bad",instance="b"}', values: 1x15}
      - {series: 'streamlogit_diverged{detector="good",instance="c"}', values: 1x5 0x10}
    alert_rule_test:
      - alertname: StreamlogitWorkersDiverged
        eval_time: 15m
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: A worker of bad has a model that differs from the published}

  - name: the guard acts on two workers, which is one alert
    interval: 1m
    input_series:
      - {series: 'streamlogit_guard_tripped{detector="bad",instance="a"}', values: 0 1}
      - {series: 'streamlogit_guard_tripped{detector="bad",instance="b"}', values: 0 1}
      - {series: 'streamlogit_guard_tripped{detector="good",instance="c"}', values: 1 0}
    alert_rule_test:
      - alertname: StreamlogitGuardTripped
        eval_time: 1m
        exp_alerts:
          - exp_labels: *page
            exp_annotations: {summary: "bad began to flag most traffic, and has stopped learning"}

  - name: five times the flags; and a restart, which takes the counters back to a snapshot
    interval: 1m
    input_series:
      - {series: 'streamlogit_model_ready{detector="bad"}', values: 1x150}
      - {series: 'streamlogit_model_events_total{detector="bad"}', values: 0+1000x150}
      - {series: 'streamlogit_model_flags_total{detector="bad"}', values: 0+10x120 1250+50x29}
      - {series: 'streamlogit_model_ready{detector="good"}', values: 1x150}
      - {series: 'streamlogit_model_events_total{detector="good"}', values: 0+1000x150}
      - {series: 'streamlogit_model_flags_total{detector="good"}', values: 0+10x132 1300 1340+10x16}
    alert_rule_test:
      - alertname: StreamlogitFlagRateJump
        eval_time: 140m
        exp_alerts:
          - exp_labels: *page
            exp_annotations: {summary: bad flags over three times its usual fraction}

  - name: the loss, which is NaN until there is a label, triples
    interval: 1m
    input_series:
      - {series: 'streamlogit_log_loss{detector="bad"}', values: NaN NaN 0.02x240 0.06x150}
      - {series: 'streamlogit_log_loss{detector="good"}', values: NaN NaN 0.02x240 0.03x150}
    alert_rule_test:
      - alertname: StreamlogitLossRising
        eval_time: 6h
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: bad has twice its usual log loss}

  - name: low scores become rare, and a field goes missing
    interval: 1m
    input_series:
      - {series: 'streamlogit_model_ready{detector="bad"}', values: 1x180}
      - {series: 'streamlogit_model_events_total{detector="bad"}', values: 0+100x180}
      - {series: 'streamlogit_score_bucket{detector="bad",le="0.01"}', values: 0+90x120 10840+40x59}
      - series: streamlogit_missing_values_total{detector="bad",field="country"}
        values: 0x120 100+100x59
      - {series: 'streamlogit_model_ready{detector="good"}', values: 1x180}
      - {series: 'streamlogit_model_events_total{detector="good"}', values: 0+100x180}
      - {series: 'streamlogit_score_bucket{detector="good",le="0.01"}', values: 0+90x120 10880+80x59}
      - {series: 'streamlogit_missing_values_total{detector="good",field="memo"}', values: 0+90x180}
    alert_rule_test:
      - alertname: StreamlogitScoreDrift
        eval_time: 170m
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: The scores of bad have shifted}
      - alertname: StreamlogitFieldMissing
        eval_time: 170m
        exp_alerts:
          - exp_labels: {detector: bad, field: country, severity: ticket}
            exp_annotations: {summary: country is missing from more events of bad}

  - name: labels stop while events still expire; and a detector that never had late labels
    interval: 5m
    input_series:
      - {series: 'streamlogit_labels_total{detector="bad",outcome="matched"}', values: 0+5x24 120x320}
      - {series: 'streamlogit_labels_total{detector="bad",outcome="assumed"}', values: 0+500x344}
      - {series: 'streamlogit_labels_total{detector="good",outcome="matched"}', values: 0x344}
    alert_rule_test:
      - {alertname: StreamlogitLabelsStopped, eval_time: 20h, exp_alerts: []}
      - alertname: StreamlogitLabelsStopped
        eval_time: 28h
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: bad has had no label for a day}

  - name: a flood of labels; and a file of them that comes every day
    interval: 5m
    input_series:
      - series: streamlogit_labels_total{detector="bad",outcome="matched"}
        values: 0+5x312 5000+5x12
      - series: streamlogit_labels_total{detector="good",outcome="matched"}
        values: 0x24 3000x287 7000x12
    alert_rule_test:
      - alertname: StreamlogitLabelSurge
        eval_time: 26h30m
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: bad has had three times the labels of its busiest hour}

  - name: labels pile up for ids that never come; and labels that are only a moment early
    interval: 1m
    input_series:
      - {series: 'streamlogit_labels_total{detector="bad",outcome="early"}', values: 0+10x60}
      - {series: 'streamlogit_labels_total{detector="bad",outcome="unknown"}', values: 0x60}
      - {series: 'streamlogit_labels_pending{detector="bad"}', values: 0+10x60}
      - {series: 'streamlogit_labels_total{detector="good",outcome="early"}', values: 0+10x60}
      - {series: 'streamlogit_labels_total{detector="good",outcome="unknown"}', values: 0x60}
      - {series: 'streamlogit_labels_pending{detector="good"}', values: 5x60}
    alert_rule_test:
      - alertname: StreamlogitLabelsUnmatched
        eval_time: 1h
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: Over a quarter of the labels for bad find no event}

  - name: workers vanish for two days; and workers that return
    interval: 5m
    input_series:
      - {series: 'streamlogit_ready{detector="bad"}', values: 1x5 stale}
      - {series: 'streamlogit_ready{detector="good"}', values: 1x5 0x400 1x100}
    alert_rule_test:
      - alertname: StreamlogitDown
        eval_time: 36h
        exp_alerts:
          - exp_labels: *page
            exp_annotations: {summary: "bad has no ready worker"}

  - name: a partition stays unreadable and a topic is recreated; and a leader that moves
    interval: 1m
    input_series:
      - {series: 'streamlogit_unreadable_partitions{detector="bad"}', values: 1x10}
      - {series: 'streamlogit_unreadable_partitions{detector="good"}', values: 0x7 1x3}
      - {series: 'streamlogit_source_resets_total{detector="bad"}', values: 0x5 1x5}
      - {series: 'streamlogit_source_resets_total{detector="good"}', values: 0x10}
    alert_rule_test:
      - alertname: StreamlogitPartitionUnreadable
        eval_time: 10m
        exp_alerts:
          - exp_labels: *page
            exp_annotations: {summary: "bad cannot read a partition"}
      - alertname: StreamlogitSourceReset
        eval_time: 10m
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: "A source topic of bad was recreated or truncated"}

  - name: the flag rate falls to a tenth; and to a half
    interval: 5m
    input_series:
      - {series: 'streamlogit_model_ready{detector="bad"}', values: 1x200}
      - {series: 'streamlogit_model_events_total{detector="bad"}', values: 0+1000x200}
      - {series: 'streamlogit_model_flags_total{detector="bad"}', values: 0+10x100 1000+1x99}
      - {series: 'streamlogit_model_ready{detector="good"}', values: 1x200}
      - {series: 'streamlogit_model_events_total{detector="good"}', values: 0+1000x200}
      - {series: 'streamlogit_model_flags_total{detector="good"}', values: 0+10x100 1000+5x99}
    alert_rule_test:
      - alertname: StreamlogitFlagRateFalling
        eval_time: 15h
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: "bad flags under a third of its usual fraction"}

  - name: learning stops, or silence is paused; a freeze is forgotten; and a recent freeze
    interval: 5m
    input_series:
      - {series: 'streamlogit_model_events_total{detector="bad"}', values: 0+100x320}
      - {series: 'streamlogit_examples_learned_total{detector="bad"}', values: 500x320}
      - {series: 'streamlogit_model_events_total{detector="paused"}', values: 0+100x320}
      - {series: 'streamlogit_examples_learned_total{detector="paused"}', values: 0+1x320}
      - {series: 'streamlogit_silence{detector="paused",state="paused"}', values: 1x320}
      - {series: 'streamlogit_silence_lag_seconds{detector="paused"}', values: 0+300x320}
      - {series: 'streamlogit_model_events_total{detector="frozen"}', values: 0+100x320}
      - {series: 'streamlogit_examples_learned_total{detector="frozen"}', values: 500x320}
      - {series: 'streamlogit_frozen{detector="frozen"}', values: 1x320}
      - {series: 'streamlogit_model_events_total{detector="good"}', values: 0+100x320}
      - {series: 'streamlogit_examples_learned_total{detector="good"}', values: 0+100x320}
      - {series: 'streamlogit_frozen{detector="good"}', values: 0x300 1x20}
    alert_rule_test:
      - alertname: StreamlogitLearningStopped
        eval_time: 26h
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: "bad decides events, and has not learned from them for a day"}
          - exp_labels: {detector: paused, severity: ticket}
            exp_annotations: {summary: "paused decides events, and has not learned from them for a day"}
      - alertname: StreamlogitFrozen
        eval_time: 26h
        exp_alerts:
          - exp_labels: {detector: frozen, severity: ticket}
            exp_annotations: {summary: "frozen has been frozen for six hours"}

  - name: a field and the id are never present; and a rare field
    interval: 1m
    input_series:
      - {series: 'streamlogit_model_events_total{detector="bad"}', values: 0+100x30}
      - {series: 'streamlogit_missing_values_total{detector="bad",field="iban"}', values: 0+100x30}
      - {series: 'streamlogit_missing_ids_total{detector="bad"}', values: 0+100x30}
      - {series: 'streamlogit_model_events_total{detector="good"}', values: 0+100x30}
      - {series: 'streamlogit_missing_values_total{detector="good",field="iban"}', values: 0+99x30}
      - {series: 'streamlogit_missing_ids_total{detector="good"}', values: 0+4x30}
    alert_rule_test:
      - alertname: StreamlogitFieldNeverPresent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {detector: bad, field: iban, severity: ticket}
            exp_annotations: {summary: "No event of bad has the field iban"}
      - alertname: StreamlogitIdsMissing
        eval_time: 30m
        exp_alerts:
          - exp_labels: *ticket
            exp_annotations: {summary: "Over 5% of the events of bad have no id"}

  - name: a rule matches a hundred times as often; and three times
    interval: 5m
    input_series:
      - {series: 'streamlogit_rule_hits_total{detector="bad",rule="r"}', values: 0+10x320 4200+1000x6}
      - {series: 'streamlogit_rule_hits_total{detector="good",rule="r"}', values: 0+10x320 3230+30x6}
    alert_rule_test:
      - alertname: StreamlogitRuleSurge
        eval_time: 27h10m
        exp_alerts:
          - exp_labels: {detector: bad, rule: r, severity: ticket}
            exp_annotations: {summary: The rule r of bad matches ten times as often}
