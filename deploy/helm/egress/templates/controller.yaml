{{- /* The nodes trust this one certificate for the controller. An upgrade keeps it. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace "egress-controller").data }}
{{- if not $tls }}
{{- $ca := genCA "egress-controller-ca" 3650 }}
{{- $own := genSignedCert "egress-controller" nil (list "egress-controller") 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata: {name: egress-controller}
type: kubernetes.io/tls
data: {{ toJson $tls }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: egress-controller}
data:
  ca.crt: {{ get $tls "ca.crt" | b64dec | quote }}
---
apiVersion: v1
kind: Service
metadata: {name: egress-controller}
spec:
  selector: {app.kubernetes.io/name: egress, app.kubernetes.io/component: controller}
  ports: [{port: 443, targetPort: 8443}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: egress-controller}
spec:
  replicas: 1
  # Two at once could tell a node different things.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: egress, app.kubernetes.io/component: controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: egress, app.kubernetes.io/component: controller}
      annotations: {egress.internal/config: {{ print .Values.config (get $tls "tls.crt") | sha256sum | quote }}}
    spec:
      serviceAccountName: egress-controller
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: egress
          {{- include "egress.image" . | nindent 10 }}
          command: [egress-kube, controller]
          env:
            - {name: CLUSTER_DOMAIN, value: {{ quote .Values.clusterDomain }}}
            - {name: SHARED_SERVICES, value: {{ join "," .Values.sharedServices | quote }}}
          startupProbe: {httpGet: {path: /healthz, port: 8443, scheme: HTTPS}, periodSeconds: 1, failureThreshold: 600}
          resources: {{ toJson .Values.controller.resources }}
          {{- include "egress.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/egress-kube, readOnly: true}
            - {name: tls, mountPath: /etc/egress-tls, readOnly: true}
      volumes:
        - {name: config, configMap: {name: egress-config}}
        - {name: tls, secret: {secretName: egress-controller}}
