{{- $image := include "ddpjob.image" (list . .Values.operator.image) }}
{{- $settings := dict
  "operatorImage" $image
  "trainerImage" (include "ddpjob.image" (list . .Values.trainer.image))
  "imagePullPolicy" .Values.imagePullPolicy
  "rendezvousUrl" (printf "http://%s.%s.svc:8080" (include "ddpjob.name" .) .Release.Namespace)
  "scrapeAnnotations" .Values.metrics.annotations
}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "ddpjob.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
spec:
  # Never two at once: each would hear only some of a job's agents.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "ddpjob.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ddpjob.labels" . | nindent 8 }}
      {{- if .Values.metrics.annotations }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
      {{- end }}
    spec:
      serviceAccountName: {{ include "ddpjob.name" . }}
      enableServiceLinks: false
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.operator.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.operator.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.operator.affinity | nindent 8 }}
      priorityClassName: {{ .Values.operator.priorityClassName | quote }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ $image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          env:
            - name: DDPJOB_OPERATOR_SETTINGS
              value: {{ toJson $settings | quote }}
          ports:
            - {name: rendezvous, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: rendezvous}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: rendezvous}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ddpjob.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
spec:
  selector: {{- include "ddpjob.selector" . | nindent 4 }}
  ports:
    - {name: rendezvous, port: 8080, targetPort: rendezvous}
