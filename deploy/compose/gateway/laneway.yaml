# The running gateway follows changes in this file.
listen: {grpc: "0.0.0.0:50051", http: "0.0.0.0:8080", admin: "0.0.0.0:9464"}
connection_age: 30s

# The status page shows tenants, spending and requests only to this key.
# admin: {api_key_env: LANEWAY_ADMIN_KEY}

backends:
  - {name: gpu, adapter: vllm, url: "http://vllm:8000"}

tenants:
  - {name: default, api_key_env: LANEWAY_API_KEY}
