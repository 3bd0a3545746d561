# A local stack: `docker compose up --build`. Every port is published on loopback only.
name: amqp-gate

services:
  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: demo
      RABBITMQ_DEFAULT_PASS: demo
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]

  # The gate reconnects until the broker is up, and reloads config/schemas on change.
  gate:
    build: .
    environment:
      AMQP_URL: amqp://demo:demo@rabbitmq:5672/
    volumes: ["./config:/etc/amqp-gate:ro"]
    ports: ["127.0.0.1:9673:9673"]
    depends_on: [rabbitmq]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 25s

  # Log in at http://localhost:9674 as demo, with the password demo.
  console:
    build: .
    command: [console, -c, /etc/amqp-gate/gate.yaml, --listen, "0.0.0.0:9674"]
    environment:
      AMQP_URL: amqp://demo:demo@rabbitmq:5672/
    volumes: ["./config:/etc/amqp-gate:ro"]
    tmpfs: [/tmp]
    ports: ["127.0.0.1:9674:9674"]
    depends_on: [rabbitmq]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 25s

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/amqp-gate/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/amqp-gate.json
    volumes:
      - ./deploy/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./deploy/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/amqp-gate.yaml:ro
      - ./helm/amqp-gate/files/dashboard.json:/etc/grafana/dashboards/amqp-gate.json:ro
    ports: ["127.0.0.1:3000:3000"]
