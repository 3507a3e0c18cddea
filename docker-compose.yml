# cnnreg on PostgreSQL and S3, watched by Prometheus. See docs/deployment.md.
#   docker compose up                  on the CPU
#   docker compose --profile gpu up    on NVIDIA GPUs
name: cnnreg

x-cnnreg: &cnnreg
  build: .
  init: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-registry-user: &registry-user
  <<: *cnnreg
  environment: &registry
    CNNREG_REGISTRY: postgresql://cnnreg@database:5432/cnnreg
    CNNREG_BLOBS: s3://cnnreg
    PGPASSFILE: /secrets/service/pgpass
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_SHARED_CREDENTIALS_FILE: /secrets/service/aws-credentials
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
    # Where weights come from. These two pass through if they are set.
    CNNREG_MIRROR:
    HF_ENDPOINT:
  volumes:
    - service-secrets:/secrets/service:ro
    - cache:/cache

x-service: &service
  <<: *registry-user
  command:
    - serve
    - --listen=0.0.0.0:50051
    - --http=0.0.0.0:8000
    - --tls-cert=/secrets/service/cert.pem
    - --tls-key=/secrets/service/key.pem
    - --token-file=/secrets/service/token
    - --metrics=0.0.0.0:9464
  depends_on:
    export: {condition: service_completed_successfully}
  networks:
    default: {aliases: [service]}
    storage: {}
  ports: ["127.0.0.1:${CNNREG_PORT:-50051}:50051", "127.0.0.1:${CNNREG_HTTP_PORT:-8000}:8000"]
  healthcheck:
    test: [CMD, python, /opt/cnnreg/healthcheck.py, "127.0.0.1:50051", /secrets/service/cert.pem]
    interval: 10s
    timeout: 10s
    start_period: 2m
  restart: unless-stopped
  stop_grace_period: 35s # it drains for up to 30

services:
  secrets:
    <<: *cnnreg
    build: {context: ., target: cpu}
    entrypoint: [sh, /opt/cnnreg/make-secrets.sh, /secrets/database, /secrets/s3, /secrets/service]
    environment:
      TLS_NAMES: ${CNNREG_TLS_NAMES:-}
    network_mode: none
    volumes:
      - database-secrets:/secrets/database
      - s3-secrets:/secrets/s3
      - service-secrets:/secrets/service

  database:
    image: postgres:17
    depends_on:
      secrets: {condition: service_completed_successfully}
    environment:
      POSTGRES_USER: cnnreg
      POSTGRES_DB: cnnreg
      POSTGRES_PASSWORD_FILE: /secrets/database/password
    networks: [storage]
    volumes:
      - database-secrets:/secrets/database:ro
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that initialises the database listens on a socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=cnnreg]
      interval: 2s
      start_period: 1m
    restart: unless-stopped

  s3:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1 # the filer and the volume server ask for no credentials
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.grpc=18333
      - -s3.port.iceberg=0
      - -s3.config=/secrets/s3/identities.json
    depends_on:
      secrets: {condition: service_completed_successfully}
    environment:
      # The gateway's gRPC port edits identities. This makes it ask for a certificate that no one else holds.
      WEED_GRPC_CA: /secrets/s3/cert.pem
      WEED_GRPC_S3_CERT: /secrets/s3/cert.pem
      WEED_GRPC_S3_KEY: /secrets/s3/key.pem
    networks: [storage]
    volumes:
      - s3-secrets:/secrets/s3:ro
      - blobs:/data
    healthcheck:
      test: [CMD, wget, -q, -O, "-", "http://127.0.0.1:8333/healthz"]
      interval: 2s
      start_period: 1m
    restart: unless-stopped
    stop_grace_period: 1m

  export:
    <<: *registry-user
    command: export ${CNNREG_EXPORT:-resnet50}
    depends_on:
      database: {condition: service_healthy}
      s3: {condition: service_healthy}
    networks: [default, storage]

  service:
    <<: *service
    build: {context: ., target: cpu}
    profiles: ["", cpu] # "" is the profile when none is chosen

  service-gpu:
    <<: *service
    profiles: [gpu]
    environment:
      <<: *registry
      CNNREG_DEVICE: cuda # fail rather than fall back to the CPU
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility, video]}

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:${CNNREG_PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, "-", "http://127.0.0.1:9090/-/ready"]
      interval: 10s
    restart: unless-stopped

networks:
  storage: {internal: true}

volumes:
  database:
  blobs:
  cache:
  metrics:
  database-secrets:
  s3-secrets:
  service-secrets:
