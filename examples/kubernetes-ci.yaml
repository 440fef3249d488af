# CI jobs that may fetch from GitHub and a package registry, and use a token for one repository. docs/kubernetes.md explains it.
apiVersion: egress.internal/v1alpha1
kind: EgressCredential
metadata:
  name: github
spec:
  env: GITHUB_TOKEN
  secretRef: {name: github, key: token}
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: runners}
---
apiVersion: v1
kind: Namespace
metadata:
  name: runners
  labels:
    egress.internal/policy: build
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: egress.internal/v1alpha1
kind: EgressPolicy
metadata:
  name: build
  namespace: runners
spec:
  http:
    read: ["@github", "packages.example.com"]
  credentials: [github]
  repo: example/app
---
# The job itself needs no change.
apiVersion: batch/v1
kind: Job
metadata:
  name: build
  namespace: runners
spec:
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: runner
          image: registry.example.com/runner:1
          command: [sh, -c, 'curl -fsS -H "Authorization: Bearer $GITHUB_TOKEN" https://api.github.com/repos/example/app']
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
