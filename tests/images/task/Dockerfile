# As a task is built: a plain user with sudo, and an entrypoint that prepares the machine.
FROM errand-test:debian
RUN useradd --create-home agent && echo 'agent ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/agent \
    && install -d -o agent /app && install -d /srv && echo 42 >/srv/answer
COPY start.sh /usr/local/bin/
USER agent
WORKDIR /app
ENTRYPOINT ["start.sh"]
