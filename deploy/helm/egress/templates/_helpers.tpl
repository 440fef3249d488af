{{- define "egress.image" -}}
image: {{ required "set `image` to the name of the image that `cargo xtask image` has built" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{- define "egress.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Workers get this, and the file may have had a private key beside its certificates. */}}
{{- define "egress.upstreamCa" -}}
{{ regexFindAll "-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----" .Values.upstreamCa -1 | join "\n" }}
{{- end }}

{{/* The two cases in which a pod is confined. No pod is in both. */}}
{{- define "egress.selectors" -}}
{{- $labelled := dict "key" "egress.internal/policy" "operator" "Exists" }}
{{- $unlabelled := dict "key" "egress.internal/policy" "operator" "DoesNotExist" }}
{{- $others := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" (list .Release.Namespace) -}}
namespace:
  namespaceSelector: {matchExpressions: {{ list $labelled $others | toJson }}}
pod:
  namespaceSelector: {matchExpressions: {{ list $unlabelled $others | toJson }}}
  objectSelector: {matchExpressions: {{ list $labelled | toJson }}}
{{- end }}
