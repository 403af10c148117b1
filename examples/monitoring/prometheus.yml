# Copy the rule files and the scrape job that you need into your own Prometheus configuration.
rule_files: [alerts.yml, engines.yml]

scrape_configs:
  # For a server started with: kvserve up PROFILE --metrics-port 9400
  - job_name: kvserve
    static_configs:
      - targets: [localhost:9400]

  # For the pods of `kvserve render --format k8s`. Prometheus must run in the cluster.
  - job_name: kvserve-pods
    kubernetes_sd_configs:
      - role: pod
    # llama-server's metrics are behind its API key:
    # authorization: {credentials_file: /etc/prometheus/llama-key}
    relabel_configs:
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_annotation_prometheus_io_scrape
          - __meta_kubernetes_pod_container_name
        regex: true;engine
      - {source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_path], target_label: __metrics_path__}
      - {source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_scheme], target_label: __scheme__}
      - {source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name], target_label: name}
