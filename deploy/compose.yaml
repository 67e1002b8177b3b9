# Kafka, two workers, simulated payments, Prometheus and Grafana, to try on one machine:
#
#   docker compose -f deploy/compose.yaml up --build
#
# The dashboard is at http://127.0.0.1:3000. `--profile challenger` adds a second detector.

x-streamlogit: &streamlogit
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment: &environment
    STREAMLOGIT_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
  volumes:
    - ../config.toml:/etc/streamlogit/config.toml:ro
  depends_on:
    topics:
      condition: service_completed_successfully
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 60s

services:
  kafka:
    image: &kafka-image apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: STACK://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: STACK://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: STACK:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: /opt/kafka/bin/kafka-cluster.sh cluster-id --bootstrap-server localhost:19092
      interval: 10s
      timeout: 20s
      retries: 12

  topics:
    image: *kafka-image
    depends_on:
      kafka:
        condition: service_healthy
    entrypoint: [sh, -ec]
    command:
      - for topic in transactions chargebacks; do
          /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092
          --create --if-not-exists --partitions 4 --topic $$topic;
        done

  detector:
    <<: *streamlogit
    restart: unless-stopped
    deploy:
      replicas: 2

  challenger:
    <<: *streamlogit
    profiles: [challenger]
    restart: unless-stopped
    environment:
      <<: *environment
      STREAMLOGIT_NAME: challenger
      STREAMLOGIT_KAFKA__FLAGS: challenger-flags
      STREAMLOGIT_FEATURES__ENTITIES: card

  # About four hours of traffic, in which a simulated day takes 15 seconds.
  traffic:
    <<: *streamlogit
    command: send -c /etc/streamlogit/config.toml --simulate 3000000 --rate 200
    stop_signal: SIGINT

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro

  # Anyone on this machine may look. There is no account, so there is no password.
  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/streamlogit.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboard.json:/etc/dashboards/streamlogit.json:ro
