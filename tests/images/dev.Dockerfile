# As a dev container is built: a user whose home is named only in passwd, and holds the project.
FROM errand-test:debian
RUN useradd --create-home --shell /bin/bash --uid 1000 --groups users dev
COPY commit.sh /usr/local/bin/
COPY --chown=dev:dev project /home/dev/project
USER dev
WORKDIR /home/dev/project
RUN commit.sh \
    && python3 -m venv --without-pip ~/venv \
    && echo '. ~/venv/bin/activate' >>~/.bashrc
