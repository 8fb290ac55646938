# Debian's Redis, in place of redis:7.
FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends redis-server
USER redis
WORKDIR /var/lib/redis
