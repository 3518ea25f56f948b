# Prometheus alert rules. Name this file under `rule_files`, and scrape with the job name `bulkhead`.
groups:
  - name: bulkhead
    rules:
      - alert: BulkheadDown
        expr: up{job="bulkhead"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The router does not answer, or refuses the scrape's admin key.
      - alert: BulkheadModelFailed
        expr: bulkhead_model_state{state="failed"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} cannot start. `bulkhead status` gives the cause."
      - alert: BulkheadRequestsFailing
        expr: |
          sum by (instance, model) (rate(bulkhead_request_failure_total{status=~"5.."}[5m]))
          / (
            sum by (instance, model) (rate(bulkhead_request_success_total[5m]))
            + sum by (instance, model) (rate(bulkhead_request_failure_total[5m]))
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the requests to {{ $labels.model }} end in a server error.
      - alert: BulkheadEngineCrashing
        expr: increase(bulkhead_engine_restarts_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps crashing. `bulkhead crashes` lists the reports."
      - alert: BulkheadRequestConvicted
        expr: increase(bulkhead_requests_convicted_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A request crashed {{ $labels.model }}. Its crash report names the request.
      - alert: BulkheadConfigRefused
        expr: bulkhead_config_error == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The saved config file is not in effect. `bulkhead status` gives the cause.
      - alert: BulkheadLongWaits
        expr: |
          histogram_quantile(0.9,
            sum by (instance, model, le) (rate(bulkhead_request_queue_time_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the requests to {{ $labels.model }} wait over 10 s for their turn.
      - alert: BulkheadCacheTooSmall
        expr: rate(bulkhead_num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps preempting requests. Give it a larger share."
      - alert: BulkheadOverItsShare
        expr: bulkhead_memory_used_bytes > bulkhead_memory_budget_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The command of {{ $labels.model }} takes more memory than its share.
      - alert: BulkheadKeyAtItsLimit
        expr: rate(bulkhead_key_refusals_total[5m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The key {{ $labels.key }} keeps reaching its {{ $labels.limit }}.
