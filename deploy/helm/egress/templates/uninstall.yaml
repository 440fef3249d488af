apiVersion: batch/v1
kind: Job
metadata:
  name: egress-uninstall
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: egress-uninstall
      restartPolicy: Never
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: egress
          {{- include "egress.image" . | nindent 10 }}
          command: [egress-kube, uninstall]
          {{- include "egress.unprivileged" . | nindent 10 }}
