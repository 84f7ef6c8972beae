name: megamorph

x-member: &member
  image: megamorph
  pull_policy: never
  user: ${RUN_AS:?Set RUN_AS to the user and group that own the certificates and the data}
  init: true
  cap_drop: [ALL]
  working_dir: /data
  volumes:
    - ./certificates:/certificates:ro
    - ${DATA:?Set DATA to the directory that holds the scans and the study}:/data
  environment:
    DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
    DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /certificates/authority.pem
    DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /certificates/member.pem
    DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /certificates/member.key
    DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /certificates/member.pem
    DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /certificates/member.key
    DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /certificates/member.pem
    DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /certificates/member.key

# No port is published. Dask's HTTP servers have no authentication, so they stay on each container's loopback.
services:
  scheduler:
    <<: *member
    restart: unless-stopped
    command: dask scheduler --host tls://scheduler:8786 --no-dashboard --dashboard-address 127.0.0.1:0

  worker:
    <<: *member
    restart: unless-stopped
    depends_on: [scheduler]
    command: dask worker tls://scheduler:8786 --nthreads 1 --memory-limit 2GiB --no-dashboard --dashboard-address 127.0.0.1:0
    deploy:
      replicas: 2

  client:
    <<: *member
    profiles: [client]
    entrypoint: [megamorph]

networks:
  default:
    internal: true
