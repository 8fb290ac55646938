FROM python:3.11-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends binutils
WORKDIR /source
COPY . .
RUN python -m venv /opt/tailtuner \
    && /opt/tailtuner/bin/pip install --no-cache-dir --no-compile --constraint constraints.txt .
RUN bash deploy/slim-image.sh /opt/tailtuner

FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends openssh-client \
    && rm -rf /var/lib/apt/lists/* /var/cache/debconf/*-old /var/lib/dpkg/*-old \
        /usr/bin/scp /usr/bin/sftp /usr/lib/openssh/ssh-keysign
RUN useradd --uid 10001 --home-dir /var/lib/tailtuner tailtuner \
    && install --directory --owner tailtuner --group tailtuner --mode 700 /var/lib/tailtuner /var/lib/tailtuner/servers
COPY --from=build /opt/tailtuner /opt/tailtuner
ENV PATH=/opt/tailtuner/bin:$PATH TAILTUNER_HOME=/var/lib/tailtuner PYTHONUNBUFFERED=1
USER 10001
WORKDIR /var/lib/tailtuner
EXPOSE 8000
CMD ["tailtuner", "up", "--host", "0.0.0.0"]
