# Debian's PostgreSQL, in place of postgres:17. It reads the same three variables, and keeps its data in the same place.
FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends postgresql \
    && ln --symbolic /usr/lib/postgresql/*/bin/* /usr/local/bin \
    && install --directory --owner postgres --mode 700 /var/lib/postgresql/data
COPY start-postgres.sh /
ENV PGDATA=/var/lib/postgresql/data
USER postgres
STOPSIGNAL SIGINT
ENTRYPOINT ["bash", "/start-postgres.sh"]
CMD ["postgres"]
