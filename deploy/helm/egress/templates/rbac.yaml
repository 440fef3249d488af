{{- $rules := `
egress-controller:
  ClusterRole:
    - {apiGroups: [""], resources: [pods, namespaces, services, nodes], verbs: [list, watch]}
    - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
    - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch]}
    - {apiGroups: [""], resources: [configmaps], resourceNames: [egress-env], verbs: [list, watch, create, patch]}
    - {apiGroups: [egress.internal], resources: [egresspolicies, egresscredentials], verbs: [list, watch]}
    - {apiGroups: [egress.internal], resources: [egresspolicies/status, egresscredentials/status], verbs: [patch]}
    - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
    - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [egress-controller], verbs: [get]}
  Role:
    - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
egress-node:
  ClusterRole:
    - {apiGroups: [""], resources: [events], verbs: [create]}
  Role:
    - {apiGroups: [""], resources: [services], resourceNames: [egress-controller], verbs: [get]}
egress-uninstall:
  Role:
    - {apiGroups: [apps], resources: [daemonsets], resourceNames: [egress-node], verbs: [list, watch, patch]}
` }}
{{- range $name, $roles := fromYaml $rules }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}}
{{- with $.Values.imagePullSecrets }}
imagePullSecrets: [{{ range . }}{name: {{ quote . }}}, {{ end }}]
{{- end }}
{{- range $kind, $rules := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {name: {{ $name }}}
rules: {{ toJson $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}]
{{- end }}
{{- end }}
