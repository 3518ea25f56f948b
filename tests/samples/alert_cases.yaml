# For `promtool test rules`. All is well for 40 minutes, and then every alert has its cause.
rule_files: [../../examples/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="bulkhead"}', values: 1x40 0x40}
      - {series: 'bulkhead_model_state{model="m", state="failed"}', values: 0x40 1x40}
      - {series: 'bulkhead_request_success_total{model="m"}', values: 0+100x80}
      - {series: 'bulkhead_request_failure_total{model="m", status="503"}', values: 0+1x40 50+10x40}
      - {series: 'bulkhead_engine_restarts_total{model="m"}', values: 0x30 1x10 2+1x40}
      - {series: 'bulkhead_requests_convicted_total{model="m"}', values: 0x70 1x10}
      - {series: 'bulkhead_config_error', values: 0x37 1x43}
      - {series: 'bulkhead_request_queue_time_seconds_bucket{model="m", le="10.0"}', values: 0+10x40 405+5x40}
      - {series: 'bulkhead_request_queue_time_seconds_bucket{model="m", le="20.0"}', values: 0+10x80}
      - {series: 'bulkhead_request_queue_time_seconds_bucket{model="m", le="+Inf"}', values: 0+10x80}
      - {series: 'bulkhead_num_preemptions_total{model="m"}', values: 0+1x40 50+10x40}
      - {series: 'bulkhead_memory_used_bytes{model="m"}', values: 9x40 11x40}
      - {series: 'bulkhead_memory_budget_bytes{model="m"}', values: 10x80}
      - {series: 'bulkhead_key_refusals_total{key="k", limit="max_concurrent"}', values: 0x35 1+1x45}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 40m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="BulkheadDown"}', value: 1}
          - {labels: '{alertname="BulkheadModelFailed"}', value: 1}
          - {labels: '{alertname="BulkheadRequestsFailing"}', value: 1}
          - {labels: '{alertname="BulkheadEngineCrashing"}', value: 1}
          - {labels: '{alertname="BulkheadRequestConvicted"}', value: 1}
          - {labels: '{alertname="BulkheadConfigRefused"}', value: 1}
          - {labels: '{alertname="BulkheadLongWaits"}', value: 1}
          - {labels: '{alertname="BulkheadCacheTooSmall"}', value: 1}
          - {labels: '{alertname="BulkheadOverItsShare"}', value: 1}
          - {labels: '{alertname="BulkheadKeyAtItsLimit"}', value: 1}
