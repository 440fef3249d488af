apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: egress}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods, pods/ephemeralcontainers]}
  variables:
    - name: isNew
      expression: oldObject == null
    # Other changes must pass, or a pod that is older than its namespace's label could not even be deleted.
    - name: isJudged
      expression: |
        variables.isNew || request.?subResource.orValue("") == "ephemeralcontainers"
        || "egress.internal/policy" in object.metadata.?labels.orValue({}) && !("egress.internal/policy" in oldObject.metadata.?labels.orValue({}))
    - name: containers
      expression: |
        object.spec.containers.map(c, dyn(c)) + object.spec.?initContainers.orValue([]).map(c, dyn(c)) + object.spec.?ephemeralContainers.orValue([]).map(c, dyn(c))
    - name: hadGate
      expression: '!variables.isNew && "egress.internal/confined" in oldObject.metadata.?annotations.orValue({}) && has(oldObject.spec.initContainers)'
    - name: harmless
      expression: |
        ["AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "IPC_LOCK", "KILL", "MKNOD", "NET_BIND_SERVICE", "NET_RAW",
         "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT", "SYS_NICE", "SYS_PTRACE", "SYS_RESOURCE"]
  validations:
    - expression: '!variables.isJudged || !(object.spec.?hostNetwork.orValue(false) || object.spec.?hostPID.orValue(false) || object.spec.?hostIPC.orValue(false))'
      message: a confined pod cannot share its node's namespaces; remove hostNetwork, hostPID and hostIPC
    - expression: |
        !variables.isJudged || object.spec.?volumes.orValue([]).all(v,
          has(v.emptyDir) || has(v.configMap) || has(v.secret) || has(v.projected) || has(v.downwardAPI)
          || has(v.persistentVolumeClaim) || has(v.ephemeral) || has(v.csi) || has(v.image))
      message: a hostPath or an inline network volume leads out of a confined pod; use an emptyDir or a PersistentVolumeClaim
    - expression: |
        !variables.isJudged || !object.spec.?hostUsers.orValue(true) && (variables.isNew || variables.hadGate) || variables.containers.all(c,
          !c.?securityContext.privileged.orValue(false) && c.?securityContext.capabilities.add.orValue([]).all(name, name in variables.harmless))
      message: 'a privileged container, or one with NET_ADMIN, SYS_ADMIN or their like, can undo its confinement; remove that, or make the pod with its label and `hostUsers: false`'
    - expression: |
        !variables.isJudged || variables.containers.all(c,
          [c.?livenessProbe, c.?readinessProbe, c.?startupProbe, c.?lifecycle.postStart, c.?lifecycle.preStop].all(action,
            !action.httpGet.host.hasValue() && !action.tcpSocket.host.hasValue()))
      message: the node would send a probe or a hook to its `host`, unconfined; remove that key
    - expression: |
        !variables.isJudged || !object.metadata.?annotations.orValue({}).exists(key, key in ["k8s.v1.cni.cncf.io/networks", "v1.multus-cni.io/default-network"])
      message: a confined pod has one network; remove the annotation that gives it another
    - expression: |
        !variables.isNew || "egress.internal/confined" in object.metadata.?annotations.orValue({}) && has(object.spec.initContainers)
          && object.spec.initContainers[0].image == {{ quote .Values.image }}
          && object.spec.initContainers[0].?command.orValue([]) == ["/usr/bin/egress", "internal", "gate"]
          && !has(object.spec.initContainers[0].args) && !has(object.spec.initContainers[0].restartPolicy)
      message: the first init container of a confined pod must be egress-gate, as egress adds it; keep other admission from changing it
    - expression: |
        !variables.hadGate || "egress.internal/confined" in object.metadata.?annotations.orValue({})
          && object.spec.initContainers[0].image == oldObject.spec.initContainers[0].image
      message: a confined pod keeps the annotation egress.internal/confined, and the image of egress-gate
    # With neither label, nothing would judge its next change.
    - expression: |
        !variables.hadGate || "egress.internal/policy" in object.metadata.?labels.orValue({})
        || "egress.internal/policy" in namespaceObject.metadata.?labels.orValue({})
      message: a confined pod keeps a policy; give the label egress.internal/policy another value instead
    # Such a pod has no gate, so nothing would hold it until its node has heard of the label.
    - expression: |
        variables.isNew || !variables.isJudged || variables.hadGate || oldObject.?status.phase.orValue("") != "Pending"
      message: this pod is starting unconfined; label it once it runs, or make it anew with the label
    # The kubelet starts these without waiting for the init containers.
    - expression: |
        request.?subResource.orValue("") != "ephemeralcontainers" || !variables.hadGate
        || oldObject.?status.initContainerStatuses.orValue([]).exists(s, s.name == "egress-gate" && s.?state.terminated.exitCode.orValue(1) == 0)
      message: this pod is not confined yet; add the ephemeral container once egress-gate has ended
{{- range $case, $selectors := include "egress.selectors" . | fromYaml }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: egress-by-{{ $case }}}
spec:
  policyName: egress
  validationActions: [Deny]
  matchResources: {{ toJson $selectors }}
{{- end }}
