apiVersion: apps/v1
kind: DaemonSet
metadata: {name: egress-node}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: egress, app.kubernetes.io/component: node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: egress, app.kubernetes.io/component: node}
      annotations: {egress.internal/config: {{ print .Values.config .Values.upstreamCa | sha256sum | quote }}}
    spec:
      serviceAccountName: egress-node
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      containers:
        - name: egress
          {{- include "egress.image" . | nindent 10 }}
          command: [egress-kube]
          args: [node]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: METRICS_PORT, value: {{ quote .Values.node.port }}}
          ports: [{name: metrics, containerPort: {{ .Values.node.port }}}]
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 1, failureThreshold: 600}
          resources: {{ toJson .Values.node.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: config, mountPath: /etc/egress-kube, readOnly: true}
            - {name: controller, mountPath: /etc/egress-controller, readOnly: true}
            # The agent mounts a file system there, which has to outlast this pod.
            - {name: run, mountPath: /run/egress, mountPropagation: Bidirectional}
            - {name: agent-state, mountPath: /var/lib/egress}
            - {name: node-state, mountPath: /var/lib/egress-kube}
            - {name: cni-conf, mountPath: /host/cni/conf}
            - {name: cni-bin, mountPath: /host/cni/bin}
      volumes:
        - {name: config, configMap: {name: egress-config}}
        - name: controller
          projected:
            sources:
              - configMap: {name: egress-controller}
              - serviceAccountToken: {audience: egress-controller, path: token}
        - {name: run, hostPath: {path: /run/egress, type: DirectoryOrCreate}}
        - {name: agent-state, hostPath: {path: /var/lib/egress, type: DirectoryOrCreate}}
        - {name: node-state, hostPath: {path: /var/lib/egress-kube, type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: {{ quote .Values.cni.confDir }}, type: Directory}}
        - {name: cni-bin, hostPath: {path: {{ quote .Values.cni.binDir }}, type: Directory}}
