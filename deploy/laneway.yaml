# A fleet of two GPU servers, a TPU slice and a hosted LPU. docs/configuration.md has every key.
# Check it with `laneway check deploy/laneway.yaml`.
listen:
  grpc: 0.0.0.0:50051
  http: 0.0.0.0:8080
  # Anyone who can reach the admin port sees backends, prices and metrics, so keep it inside your
  # network. Tenants' names, spending and requests are shown only with the admin key.
  admin: 0.0.0.0:9464

backends:
  - name: h100-a
    adapter: vllm
    url: http://gpu-a:8000
    models: &models {gpt-oss: openai/gpt-oss-120b}
    price: {per_hour: 12}
  - name: h100-b
    adapter: vllm
    url: http://gpu-b:8000
    models: *models
    price: {per_hour: 12}
  - name: v6e
    adapter: vllm
    hardware: tpu
    url: http://tpu-a:8000
    models: *models
    price: {per_hour: 21.6}
  - name: groq
    adapter: groq
    api_key_env: GROQ_API_KEY
    models: *models
    price: {input_per_mtok: 0.15, output_per_mtok: 0.60}
    limits: {dollars_per_day: 50}

classes:
  interactive: {ttft: 400ms}

rules:
  - {when: {tenant: evals}, class: batch, require: [owned]}

tenants:
  - {name: chat, api_key_env: CHAT_KEY}
  - {name: evals, api_key_env: EVALS_KEY, max_class: standard}
