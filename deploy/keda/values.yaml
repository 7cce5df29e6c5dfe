# Values for the chart: two gateways in front of the pool in vllm.yaml, which KEDA sizes.
replicas: 2

config:
  coordination: {url: "redis://redis:6379", password_env: REDIS_PASSWORD}
  # Its certificate is verified. Add ?sslrootcert=FILE for a private CA, or ?sslmode=disable.
  state: postgresql://laneway@postgres/laneway
  backends:
    - name: gpu
      adapter: vllm
      url: http://vllm-headless:8000
      models: {gpt-oss: openai/gpt-oss-20b} # An empty pool cannot be asked for them.
      pool: {cold_start: 5m}
  tenants:
    - {name: chat, api_key_file: /etc/laneway-secrets/laneway-keys/chat}

secrets:
  env: [laneway-stores] # With the keys REDIS_PASSWORD and PGPASSWORD.
  files: [laneway-keys]

serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
