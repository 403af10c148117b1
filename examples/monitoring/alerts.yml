# These alerts use the same thresholds as the advice in `kvserve status`, but over a recent window of time.
groups:
  - name: kvserve
    rules:
      - alert: KvserveUnreachable
        expr: up{job=~"kvserve.*"} == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics. The server has stopped, or is slow to start."

      - alert: KvserveNotReady
        expr: kvserve_state{state="ready"} == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} is not ready. See `kvserve logs {{ $labels.name }}`."

      - alert: KvserveRestarting
        expr: increase(kvserve_restarts_total[30m]) > 1.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} keeps restarting. `kvserve status {{ $labels.name }}` gives the last cause."

      - alert: KvservePreempting
        expr: rate(kvserve_preemptions_total[10m]) > 0.05 * rate(kvserve_requests_total[10m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} preempts over 5% of requests. `kvserve tune` finds a cache that holds them."

      - alert: KvserveCacheFull
        expr: kvserve_waiting_requests > 0 and kvserve_cache_usage >= 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for room in the cache of {{ $labels.name }}. `kvserve tune` sizes it."

      - alert: KvservePrefixesEvicted
        expr: >-
          increase(kvserve_evicted_tokens_total[1h]) > kvserve_capacity_tokens
          and rate(kvserve_cached_tokens_total[1h]) < 0.1 * rate(kvserve_prompt_tokens_total[1h])
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.name }} evicts prefixes, and reuses few. `kvserve tune --trace` shows what would help."

      - alert: KvservePromptsTooLong
        expr: increase(kvserve_too_long_requests_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} refuses prompts as too long. `kvserve tune` finds a context for them."

      - alert: KvserveRefusingRequests
        expr: >-
          rate(kvserve_refused_requests_total[30m])
          > 0.01 * (rate(kvserve_refused_requests_total[30m]) + rate(kvserve_requests_total[30m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} refuses over 1% of requests. They may be longer than its context."
