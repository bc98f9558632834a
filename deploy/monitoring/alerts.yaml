# Prometheus rules. They assume that the servers are scraped as the job omni-orchestrate.
groups:
  - name: omni-orchestrate
    rules:
      - alert: OmniServerDown
        expr: up{job="omni-orchestrate"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: OmniStageDown
        expr: max by (instance, stage) (omni_stage_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Stage {{ $labels.stage }} has no working replica. The log says why."}
      - alert: OmniRequestsFail
        expr: sum(rate(omni_requests_total{status=~"5.."}[5m])) / sum(rate(omni_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "More than 1% of requests fail."}
      - alert: OmniListenersHearGaps
        expr: sum(rate(omni_playback_gap_seconds_sum[5m])) / sum(rate(omni_time_to_first_audio_seconds_count[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The average stream has more than 0.1 s of gaps. Scale the busiest stage."}
      - alert: OmniFirstAudioIsLate
        expr: histogram_quantile(0.95, sum by (le) (rate(omni_time_to_first_audio_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in 20 waits more than 1 s for its first audio."}
      - alert: OmniRequestsAreRefused
        expr: sum(rate(omni_requests_total{status="429"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Requests are refused for overload. Add replicas or servers."}
      - alert: OmniReplicaKeepsCrashing
        expr: increase(omni_stage_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.stage }}/{{ $labels.replica }} keeps crashing. The log says why."}
      - alert: OmniReplicaDoesNotStart
        expr: omni_stage_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.stage }}/{{ $labels.replica }} has no room, or has been given up."}
