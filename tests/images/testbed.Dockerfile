# As SWE-bench builds its images: a repository at /testbed, and conda activated from ~/.bashrc.
FROM errand-test:debian
COPY conda /opt/conda
COPY project /testbed
COPY commit.sh /usr/local/bin/
WORKDIR /testbed
RUN commit.sh \
    && echo '. /opt/conda/etc/profile.d/conda.sh && conda activate testbed' >>/root/.bashrc
