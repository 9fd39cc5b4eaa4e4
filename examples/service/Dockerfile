# A template for `errand serve --http` with what E2B's programs expect: an account `user` that may use
# sudo, git, and the usual libraries for data and plots.
ARG BASE=python:3.12-slim
FROM $BASE
RUN if ! command -v sudo || ! command -v git; then \
        apt-get update && apt-get install --yes --no-install-recommends sudo git curl procps \
        && rm -rf /var/lib/apt/lists/*; \
    fi
RUN pip install --no-cache-dir pandas matplotlib
RUN useradd --create-home --shell /bin/bash user \
    && echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
USER user
WORKDIR /home/user
# This builds the list of fonts, which would otherwise slow each sandbox's first plot.
RUN python3 -c 'import matplotlib.pyplot'
