FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/tailtuner \
    && /opt/tailtuner/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends openssh-client && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --home-dir /var/lib/tailtuner tailtuner \
    && install --directory --owner tailtuner --group tailtuner --mode 700 /var/lib/tailtuner
COPY --from=build /opt/tailtuner /opt/tailtuner
ENV PATH=/opt/tailtuner/bin:$PATH TAILTUNER_HOME=/var/lib/tailtuner PYTHONUNBUFFERED=1
USER 10001
WORKDIR /var/lib/tailtuner
EXPOSE 8000
CMD ["tailtuner", "up", "--host", "0.0.0.0"]
