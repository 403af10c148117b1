# Keep the job that you need, and add it and the rule files to your own Prometheus.
rule_files: [alerts.yml, engines.yml]

scrape_configs:
  # kvserve up PROFILE --metrics-port 9400
  - job_name: kvserve
    static_configs:
      - targets: [localhost:9400]

  # The pods of kvserve render --format k8s, for a Prometheus that runs in the cluster.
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
