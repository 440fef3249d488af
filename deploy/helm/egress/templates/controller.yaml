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
      annotations: {egress.internal/config: {{ sha256sum .Values.config | quote }}}
    spec:
      serviceAccountName: egress-controller
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: egress
          {{- include "egress.image" . | nindent 10 }}
          command: [egress-kube, controller]
          env: [{name: CLUSTER_DOMAIN, value: {{ quote .Values.clusterDomain }}}]
          startupProbe: {httpGet: {path: /healthz, port: 8443, scheme: HTTPS}, periodSeconds: 1, failureThreshold: 600}
          resources: {{ toJson .Values.controller.resources }}
          {{- include "egress.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/egress-kube, readOnly: true}
            - {name: tls, mountPath: /etc/egress-tls, readOnly: true}
      volumes:
        - {name: config, configMap: {name: egress-config}}
        - {name: tls, secret: {secretName: egress-controller}}
