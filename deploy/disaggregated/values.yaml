# Values for the chart: a gateway in front of the two pools in vllm.yaml.
# docs/disaggregation.md explains the roles.
config:
  backends:
    - name: prefill
      adapter: vllm
      url: http://vllm-prefill:8000
      role: prefill
      models: {gpt-oss: openai/gpt-oss-20b}
      pool: true
    - name: decode
      adapter: vllm
      url: http://vllm-decode:8000
      role: decode
      models: {gpt-oss: openai/gpt-oss-20b}
      pool: true
  tenants:
    - {name: chat, api_key_file: /etc/laneway-secrets/laneway-keys/chat}

secrets:
  files: [laneway-keys]
