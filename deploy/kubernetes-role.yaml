# The least that tailtuner needs to tune one Deployment. Put its name in resourceNames, then:
#   kubectl apply --namespace NAMESPACE --filename kubernetes-role.yaml
# The Helm chart makes this role itself, from its value `deployments`.
# Whoever may patch a Deployment can run any image in its pods, with any secret of the namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailtuner
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tailtuner
rules:
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [vllm]
    verbs: [get, patch] # Where GitOps or an operator owns it, get is enough.
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices] # Only under KServe: the one that owns the Deployment, to write a patch for it.
    resourceNames: [vllm]
    verbs: [get]
  - apiGroups: [apps]
    resources: [replicasets] # To tell new pods from old.
    verbs: [list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/proxy] # Only for a rollout that watches real traffic on several pods: it reads each one's /metrics.
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tailtuner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: tailtuner
subjects:
  - kind: ServiceAccount
    name: tailtuner
