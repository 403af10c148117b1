# A pod of the Kubernetes export runs the engine alone. These rules give its metrics kvserve's names, so that the
# dashboard and the alerts work there too. They need the label `name`, which prometheus.yml sets.
groups:
  - name: kvserve-engines
    rules:
      - record: kvserve_cache_usage
        expr: >-
          max by (name, instance) (
            vllm:kv_cache_usage_perc
            or sglang:token_usage
          )
      - record: kvserve_running_requests
        expr: >-
          sum by (name, instance) (
            vllm:num_requests_running
            or sglang:num_running_reqs
            or llamacpp:requests_processing
          )
      - record: kvserve_waiting_requests
        expr: >-
          sum by (name, instance) (
            vllm:num_requests_waiting
            or sglang:num_queue_reqs
            or llamacpp:requests_deferred
          )
      - record: kvserve_requests_total
        expr: >-
          sum by (name, instance) (
            vllm:request_success_total
            or sglang:num_requests_total
          )
      - record: kvserve_prompt_tokens_total
        expr: >-
          sum by (name, instance) (
            vllm:prefix_cache_queries_total
            or sglang:prompt_tokens_total
            or llamacpp:prompt_tokens_total + llamacpp:prompt_tokens_cached_total
          )
      - record: kvserve_cached_tokens_total
        expr: >-
          sum by (name, instance) (
            vllm:prefix_cache_hits_total
            or sglang:cached_tokens_total
            or llamacpp:prompt_tokens_cached_total
          )
      - record: kvserve_preemptions_total
        expr: >-
          sum by (name, instance) (
            vllm:num_preemptions_total
            or sglang:num_retracted_requests_total
          )
      - record: kvserve_evicted_tokens_total
        expr: >-
          sum by (name, instance) (
            sglang:evicted_tokens_total
          )
      - record: kvserve_capacity_tokens
        expr: >-
          max by (name, instance) (
            sglang:max_total_num_tokens
          )
      - record: kvserve_prompt_p50_tokens
        expr: >-
          histogram_quantile(0.5, sum by (name, instance, le) (
            vllm:request_prompt_tokens_bucket or sglang:prompt_tokens_histogram_bucket
          ))
      - record: kvserve_prompt_p99_tokens
        expr: >-
          histogram_quantile(0.99, sum by (name, instance, le) (
            vllm:request_prompt_tokens_bucket or sglang:prompt_tokens_histogram_bucket
          ))
      - record: kvserve_output_p50_tokens
        expr: >-
          histogram_quantile(0.5, sum by (name, instance, le) (
            vllm:request_generation_tokens_bucket or sglang:generation_tokens_histogram_bucket
          ))
      - record: kvserve_output_p99_tokens
        expr: >-
          histogram_quantile(0.99, sum by (name, instance, le) (
            vllm:request_generation_tokens_bucket or sglang:generation_tokens_histogram_bucket
          ))
