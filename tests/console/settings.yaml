format: 1
slos:
  chat: [e2e:p99<=2s, ttft:p95<=250ms]
workloads:
  short:
    prompt_tokens: 64..512
    output_tokens: 32
targets:
  prod:
    launch: tailtuner-emulator serve demo --api-key "$API_KEY"
    launch_env: {API_KEY: TEST_LAUNCH_KEY}
    knobs: {max_num_seqs: 8, prefix_caching: off}
    gpu_model: H100
    gpu_count: 2
    price_per_hour: 5.6
    intended_use: |
      Answers in München: no advice.
  no:
    url: http://127.0.0.1:8001
    api_key_env: TEST_KEY
    headers_env: {X-Team: TEST_HEADER}
monitors:
  no:
    slo: chat
    rules:
      - e2e p95 above 2s over 5m for 2m
schedules:
  nightly:
    cron: 0 3 * * *
    time_zone: Europe/Berlin
    window: 02:00-05:00
    target: no
    slo: chat
    workload: short
    load: {rate_rps: 20, duration_s: 5m}
  weekly:
    cron: 0 2 * * sun
    target: prod
    overrides: {may_restart: yes}
    slo: e2e:p99<=1s
    winner: propose
    study:
      budget_s: 1h
      knobs: {concurrency: 2..64, max_num_seqs: [8, 16, 32]}
receivers:
  on-call:
    format: slack
    url_env: TEST_HOOK
    targets: [prod]
