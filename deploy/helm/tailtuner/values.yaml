# docs/run-on-kubernetes.md walks through these.

image: # No image is published. Build the Dockerfile, and push it to your registry.
  repository: ""
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret of yours, in the release's namespace, with the keys TAILTUNER_SECRET_KEY, DATABASE_URL and REDIS_URL.
secretName: ""
# For a variable that is in another Secret or under another key, and for more variables that are secret.
secrets: {}
#  DATABASE_URL: {name: postgres-app, key: uri}
#  HF_TOKEN: {}

# Settings that are not secret, from docs/reference/operations.md.
env:
  OPENBLAS_NUM_THREADS: 1 # NumPy would start a thread for each of the node's cores, whatever the pod has asked for.
#  TAILTUNER_KEEP_RECORDS_DAYS: 90

# The address at which people open the console, such as https://tailtuner.example.com. Leave it empty for port-forward.
url: ""

# The Deployments that tailtuner may read. With none, no pod gets a token.
deployments: []
#  - namespace: serving
#    name: vllm
#    patch: true       # For studies and rollouts. Leave it out where GitOps or an operator owns the Deployment.
#    podMetrics: true  # For a rollout that watches real traffic on several pods. It allows GET on any pod there.
#    inferenceService: llama  # The one that owns the Deployment, under KServe.

web:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}

worker:
  replicas: 1
  queues: [default]
  concurrency: 16
  terminationGracePeriodSeconds: 120 # To put a target's settings back, and hand its studies on.
  resources: # No CPU limit: a load generator that is throttled sends and reads late.
    requests: {cpu: 2, memory: 1Gi}

beat:
  resources:
    requests: {cpu: 100m, memory: 512Mi}

migration:
  timeoutSeconds: 270 # Keep it under Helm's --timeout, or the database could change after Helm has given up.
  resources:
    requests: {cpu: 250m, memory: 256Mi}

# Stops every service and skips the migration. It leaves one idle pod, in which to run `restore` or `adopt-key`.
maintenance: false

ingress: # For the host in `url`.
  enabled: false
  className: ""
  tlsSecretName: "" # Leave it empty if the controller or a load balancer has the certificate.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 520m # Traces.

serviceMonitor: # It needs the key TAILTUNER_METRICS_TOKEN in the Secret.
  enabled: false
  interval: 30s
  labels: {} # Those that your Prometheus selects, such as release: kube-prometheus-stack.

# For every pod.
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
volumes: [] # Such as the database's CA certificate.
volumeMounts: []
