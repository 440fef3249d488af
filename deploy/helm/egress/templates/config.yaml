apiVersion: v1
kind: ConfigMap
metadata: {name: egress-config}
data:
  egress.toml: {{ .Values.config | quote }}
  {{- if .Values.upstreamCa }}
  upstream.crt: {{ include "egress.upstreamCa" . | quote }}
  {{- end }}
---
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
