# Shardline on one machine, with Prometheus and Grafana. docs/deploy-files.md has the keys that it needs.
#   docker compose -f deploy/compose.yaml --profile cpu up --build --detach     (or --profile gpu)
name: shardline

x-shardline: &shardline
  command: shardline serve ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct} --host 0.0.0.0 --routers ${ROUTERS:-2} ${ARGS:-}
  environment:
    SHARDLINE_API_KEY: ${SHARDLINE_API_KEY:?set it to a secret of your own}
    SHARDLINE_ADMIN_KEY: ${SHARDLINE_ADMIN_KEY:?set it to a secret of your own}
    HF_TOKEN: # passed on if it is set
  ports: ["${LISTEN:-127.0.0.1}:8000:8000"]
  networks:
    default:
      aliases: [shardline] # the name that Prometheus scrapes
  volumes: ["cache:/home/shardline/.cache", "state:/home/shardline/state"]
  shm_size: 2gb # for Ray and NCCL; Docker's default is 64 MB
  stop_grace_period: 150s # past --shutdown-seconds
  restart: unless-stopped

services:
  cpu:
    <<: *shardline
    profiles: [cpu]
    image: shardline:cpu
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile, args: {TORCH: cpu}}

  gpu:
    <<: *shardline
    profiles: [gpu]
    image: shardline:cuda
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"] # it has no login
    volumes: ["./monitoring:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [api_key]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a secret of your own}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/shardline.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["${LISTEN:-127.0.0.1}:3000:3000"]
    volumes: ["./monitoring/grafana:/etc/grafana/provisioning:ro", "grafana:/var/lib/grafana"]
    restart: unless-stopped

secrets:
  api_key:
    environment: SHARDLINE_API_KEY

volumes:
  cache:
  state:
  prometheus:
  grafana:
