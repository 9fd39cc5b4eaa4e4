# As a service is built: an entrypoint, a volume that holds the project, and a system account.
FROM errand-test:debian
RUN useradd --system --create-home --home-dir /var/lib/app --uid 900 app \
    && install -d -o app /workspace /home/shared \
    && echo built | tee /workspace/note /home/shared/note /tmp/note /var/lib/app/note
COPY commit.sh entrypoint.sh /usr/local/bin/
COPY --chown=app:app project /srv/app
USER app
WORKDIR /srv/app
RUN commit.sh
ENV APP_MODE=production
VOLUME /srv/app
ENTRYPOINT ["entrypoint.sh"]
