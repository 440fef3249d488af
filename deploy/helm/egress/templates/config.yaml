apiVersion: v1
kind: ConfigMap
metadata: {name: egress-config}
data:
  egress.toml: {{ .Values.config | quote }}
  {{- if .Values.upstreamCa }}
  upstream.crt: {{ include "egress.upstreamCa" . | quote }}
  {{- end }}
---
# Some clusters, such as GKE's, admit critical pods only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata: {name: egress-critical}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}]
