# The database is healthy only after a while, and has its answer only from then on.
services:
  main:
    image: errand-test:debian
    command: [sleep, infinity]
    init: true
    working_dir: /tmp
    x-default: true
  db:
    image: errand-test:debian
    command: [sh, -c, "sleep 1; echo ${ANSWER:-42} >/srv/answer; exec python3 -m http.server -d /srv 80"]
    init: true
    volumes: [data:/srv]
    healthcheck:
      test: [CMD, nc, -z, localhost, "80"]
      interval: 300ms
      retries: 100
volumes:
  data:
