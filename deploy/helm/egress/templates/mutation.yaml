{{- $version := "admissionregistration.k8s.io/v1" }}
{{- if not (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy") }}
{{- $version = "admissionregistration.k8s.io/v1beta1" }}
{{- end }}
{{- /* `helm template` knows no cluster, and so has no kinds among its versions. */}}
{{- if and (.Capabilities.APIVersions.Has "v1/Pod") (not (.Capabilities.APIVersions.Has (print $version "/MutatingAdmissionPolicy"))) }}
{{- fail "this cluster has no MutatingAdmissionPolicy; use Kubernetes 1.36, or start the API server with `--feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true`" }}
{{- end }}
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata: {name: egress}
spec:
  failurePolicy: Fail
  # A webhook may add a container afterwards, or put one ahead of the gate. So each step can be repeated.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: |
          Object{
            metadata: Object.metadata{annotations: {"egress.internal/confined": "true"}},
            spec: Object.spec{volumes: [Object.spec.volumes{name: "egress-trust", emptyDir: Object.spec.volumes.emptyDir{}}]}
          }
    # The gate is made anew, whatever the pod's author has given that name.
    - patchType: JSONPatch
      jsonPatch:
        expression: |
          object.spec.?initContainers.orValue([]).transformList(i, c, c.name == "egress-gate", JSONPatch{op: "remove", path: "/spec/initContainers/" + string(i)})
    {{- range list "containers" "initContainers" }}
    - patchType: JSONPatch
      jsonPatch:
        expression: |
          object.spec.?{{ . }}.orValue([]).transformList(i, c,
            !c.?envFrom.orValue([]).exists(e, e.?configMapRef.name.orValue("") == "egress-env"),
            has(c.envFrom)
              ? JSONPatch{op: "add", path: "/spec/{{ . }}/" + string(i) + "/envFrom/0", value: {"configMapRef": {"name": "egress-env"}}}
              : JSONPatch{op: "add", path: "/spec/{{ . }}/" + string(i) + "/envFrom", value: [{"configMapRef": {"name": "egress-env"}}]})
          + object.spec.?{{ . }}.orValue([]).transformList(i, c,
            !c.?volumeMounts.orValue([]).exists(m, m.mountPath == "/run/egress/trust"),
            has(c.volumeMounts)
              ? JSONPatch{op: "add", path: "/spec/{{ . }}/" + string(i) + "/volumeMounts/-", value: {"name": dyn("egress-trust"), "mountPath": dyn("/run/egress/trust"), "readOnly": dyn(true)}}
              : JSONPatch{op: "add", path: "/spec/{{ . }}/" + string(i) + "/volumeMounts", value: [{"name": dyn("egress-trust"), "mountPath": dyn("/run/egress/trust"), "readOnly": dyn(true)}]})
    {{- end }}
    # With the first container's resources, the pod keeps its class of service and fits the same quotas.
    - patchType: JSONPatch
      jsonPatch:
        expression: |
          (has(object.spec.initContainers) ? [] : [JSONPatch{op: "add", path: "/spec/initContainers", value: []}]) + [
            JSONPatch{op: "add", path: "/spec/initContainers/0", value: {
              "name": dyn("egress-gate"),
              "image": dyn({{ quote .Values.image }}),
              "imagePullPolicy": dyn("IfNotPresent"),
              "command": dyn(["/usr/bin/egress", "internal", "gate"]),
              {{- if .Values.upstreamCa }}
              "env": dyn([{"name": "EGRESS_UPSTREAM_CA", "value": {{ include "egress.upstreamCa" . | quote }}}]),
              {{- end }}
              "volumeMounts": dyn([{"name": "egress-trust", "mountPath": "/run/egress/trust"}]),
              "securityContext": dyn({
                "runAsNonRoot": dyn(true), "runAsUser": dyn(65534), "readOnlyRootFilesystem": dyn(true), "allowPrivilegeEscalation": dyn(false),
                "capabilities": dyn({"drop": ["ALL"]}), "seccompProfile": dyn({"type": "RuntimeDefault"})
              })
            }},
            JSONPatch{op: "copy", from: "/spec/containers/0/resources", path: "/spec/initContainers/0/resources"}
          ]
{{- range $case, $selectors := include "egress.selectors" . | fromYaml }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata: {name: egress-by-{{ $case }}}
spec:
  policyName: egress
  matchResources: {{ toJson $selectors }}
{{- end }}
