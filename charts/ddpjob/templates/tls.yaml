{{- if not .Values.tls.existingSecret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace "ddpjob-operator-tls" }}
apiVersion: v1
kind: Secret
metadata:
  name: ddpjob-operator-tls
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
  annotations:
    # Running pods trust this authority alone, also through an uninstall and a new install.
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
data:
  {{- if $existing }}
  {{- toYaml $existing.data | nindent 2 }}
  {{- else }}
  {{- $host := printf "%s.%s.svc" (include "ddpjob.name" .) .Release.Namespace }}
  {{- $authority := genCA "ddpjob" 3650 }}
  {{- $certificate := genSignedCert (include "ddpjob.name" .) nil (list $host) 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
