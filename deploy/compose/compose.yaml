# One gateway, one vLLM on an NVIDIA GPU, Prometheus and Grafana. See docs/deployment.md.
name: laneway

services:
  gateway:
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    environment:
      LANEWAY_API_KEY: ${LANEWAY_API_KEY:?set it to the key that callers will send}
      LANEWAY_ADMIN_KEY: # For `admin` in gateway/laneway.yaml.
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080", "127.0.0.1:9464:9464"]
    volumes:
      # A folder: a mounted file would not follow an editor's rename.
      - ./gateway:/etc/laneway:ro
      - state:/var/lib/laneway
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits: {nofile: 65536}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9464/readyz')"]
      interval: 10s
      start_period: 15m # It is unready while vLLM fetches and loads the model.
    stop_grace_period: 70s
    networks: [default, engines]
    depends_on: [vllm] # So that the gateway drains before the engine stops.
    restart: unless-stopped

  vllm:
    image: vllm/vllm-openai:v0.32.0
    command: ["${MODEL:-Qwen/Qwen3-0.6B}", --enable-prompt-tokens-details]
    environment:
      HF_TOKEN:
      VLLM_MEDIA_URL_ALLOW_REDIRECTS: "0" # Or a public media URL could lead to a private one.
      VLLM_NO_USAGE_STATS: "1"
      DO_NOT_TRACK: "1"
      HF_HUB_DISABLE_TELEMETRY: "1"
    volumes: ["models:/root/.cache"]
    networks: [engines] # It asks for no key, so only the gateway may reach it.
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/laneway/compose/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/laneway/compose/prometheus.yml:ro
      - ../prometheus-rules.yml:/etc/laneway/prometheus-rules.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      # Anyone who reaches the port may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # Or a web page could read it, by having its own name resolve to this machine.
      GF_SERVER_DOMAIN: localhost
      GF_SERVER_ENFORCE_DOMAIN: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/laneway/dashboards/laneway.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/laneway.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/laneway.yaml:ro
      - ../grafana-dashboard.json:/etc/laneway/dashboards/laneway.json:ro
    restart: unless-stopped

networks: {engines: {}}
volumes: {state: {}, models: {}, prometheus: {}}
