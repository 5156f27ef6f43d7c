# Production on one host. See docs/deploying.md. To print the first login:
#   docker compose exec relay-1 cat /var/lib/agent-reach-secrets/login
name: agent-reach

x-environment: &environment
  DATABASE_URL: postgres://reach@postgres:5432/reach
  DATABASE_PASSWORD_FILE: /var/lib/agent-reach-secrets/database_password
  REDIS_URL: redis://redis:6379/0
  REACH_SECRET_KEY_FILE: /var/lib/agent-reach-secrets/secret_key
  REACH_LOGIN_PATH: /var/lib/agent-reach-secrets/login
  REACH_PUBLIC_URL: # with no value, a variable comes from the shell or from .env, if it is set there
  REACH_ALERT_URLS:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_EXPORTER_OTLP_PROTOCOL:
  OTEL_RESOURCE_ATTRIBUTES:
  OTEL_SERVICE_NAME:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:

x-logging: &logging
  driver: json-file
  options: {max-size: 10m, max-file: "3"}

# No `image` name: the services share their layers anyway, and a named image could be pulled instead of built.
x-app: &app
  build: .
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: *logging
  environment: *environment
  volumes: ["secrets:/var/lib/agent-reach-secrets:ro"]
  networks: [stores]
  restart: unless-stopped
  # Compose stops in the reverse order, so PostgreSQL and Redis stay up until the calls in flight end.
  depends_on:
    setup: {condition: service_completed_successfully}
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}

x-reaches-agents: &reaches-agents
  networks: [default, stores]
  extra_hosts: ["host.docker.internal:host-gateway"]

x-relay: &relay
  <<: [*reaches-agents, *app]
  command: [agent-reach-relay, --host, 0.0.0.0, --port, "9000", --no-background]
  environment:
    <<: *environment
    AGENT_REACH_KAFKA_USERNAME:
    AGENT_REACH_KAFKA_PASSWORD:
    REACH_DATABASE_TIMEOUT_SECONDS:
    REACH_READ_TIMEOUT_SECONDS:
    REACH_SHUTDOWN_GRACE_SECONDS:
    REACH_WRITE_TIMEOUT_SECONDS:
  stop_grace_period: ${REACH_SHUTDOWN_GRACE_SECONDS:-135}s # 3 s of failing /readyz, a deadline of 120 s, and a flush
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - >-
        from http.client import HTTPConnection; relay = HTTPConnection("127.0.0.1:9000");
        relay.request("GET", "/readyz"); assert relay.getresponse().status == 200
    interval: 5s
    timeout: 5s
    start_period: 60s

services:
  # Generates each secret once, in a file that only the image's user and root can read.
  secrets:
    build: .
    command:
      - python
      - -m
      - reach_project.secret_files
      - /var/lib/agent-reach-secrets/database_password
      - /var/lib/agent-reach-secrets/secret_key
    volumes: ["secrets:/var/lib/agent-reach-secrets"]
    network_mode: none

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: reach
      POSTGRES_DB: reach
      # The image reads it as root, before it changes to its own user. Setting `user` here would break that.
      POSTGRES_PASSWORD_FILE: /var/lib/agent-reach-secrets/database_password
    volumes:
      - postgres:/var/lib/postgresql/data
      - secrets:/var/lib/agent-reach-secrets:ro
    networks: [stores]
    shm_size: 128m
    restart: unless-stopped
    stop_grace_period: 60s
    logging: *logging
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      # Over TCP: the temporary server that creates the database listens only on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, reach, --dbname, reach]
      interval: 2s
      timeout: 5s
      start_period: 60s

  # Holds only transient data (notifications, limit counters and queued Celery tasks), so persistence is off.
  redis:
    image: redis:7.4
    command: [redis-server, --save, ""]
    tmpfs: [/data]
    networks: [stores]
    restart: unless-stopped
    logging: *logging
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 2s
      timeout: 5s
      start_period: 30s

  # Migrates, loads relay.yaml into the database, and at first start writes the login and admin API key to a file.
  setup:
    <<: *app
    command: [agent-reach-manage, prepare, --config, /etc/agent-reach/relay.yaml]
    environment:
      <<: *environment
      REACH_ADMIN_KEY:
      REACH_ADMIN_PASSWORD:
    volumes:
      - secrets:/var/lib/agent-reach-secrets # writable, for the login and for rotate_secret_key
      - ./relay.yaml:/etc/agent-reach/relay.yaml:ro,z
    restart: "no"
    depends_on:
      secrets: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}

  relay-1: *relay
  relay-2: *relay

  worker:
    <<: [*reaches-agents, *app]
    command: [celery, -A, reach_project.celery, worker]
    stop_grace_period: 30s
    healthcheck:
      test: [CMD-SHELL, 'celery -A reach_project.celery inspect ping --timeout 5 --destination "celery@$$(hostname)"']
      interval: 30s
      timeout: 20s
      start_period: 60s

  beat:
    <<: *app
    command: [celery, -A, reach_project.celery, beat, --enable-remote-control]
    healthcheck:
      # Beat stops responding to pings when its scheduler stalls.
      test:
        - CMD-SHELL
        - celery -A reach_project.celery inspect ping --timeout 5 --destination "celerybeat@$$(hostname)"
      interval: 30s
      timeout: 20s
      start_period: 60s

  front:
    image: haproxy:3.2-alpine
    command: [haproxy, -f, /usr/local/etc/haproxy/haproxy.cfg]
    ports: ["${REACH_BIND:-127.0.0.1}:${REACH_PORT:-9000}:9000"]
    volumes: ["./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro,z"]
    restart: unless-stopped
    logging: *logging
    stop_signal: SIGUSR1 # stop listening, and let open requests finish
    stop_grace_period: ${REACH_SHUTDOWN_GRACE_SECONDS:-135}s
    # No dependency on the relays. With one, HAProxy would stop first, and an open console's WebSocket would keep it
    # running for the whole grace period.
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9000/readyz"]
      interval: 5s
      timeout: 5s
      start_period: 60s

  # For the mq channel, with `--profile kafka`. Nothing depends on it: relays and agents retry until it responds.
  kafka:
    profiles: [kafka]
    image: apache/kafka:4.1.1
    environment:
      CLUSTER_ID: YWdlbnQtcmVhY2gtbXEtMQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      # A client reconnects to the address that its listener advertises, so the host needs a separate listener.
      KAFKA_LISTENERS: CONTAINERS://:9092,CONTROLLER://localhost:9093,HOST://:9094
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:9092,HOST://127.0.0.1:${REACH_KAFKA_PORT:-9094}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1 # with the default of 3, no consumer group could start
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:${REACH_KAFKA_PORT:-9094}:9094"] # no authentication, so REACH_BIND does not apply
    volumes: ["kafka:/var/lib/kafka/data"]
    restart: unless-stopped
    stop_grace_period: 30s
    logging: *logging
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 30s
      timeout: 20s
      start_period: 60s

networks:
  stores:
    internal: true

volumes:
  kafka:
  postgres:
  secrets:
