{{- $image := include "ddpjob.image" (list . .Values.operator.image) }}
{{- $settings := dict
  "operatorImage" $image
  "trainerImage" (include "ddpjob.image" (list . .Values.trainer.image))
  "imagePullPolicy" .Values.imagePullPolicy
  "rendezvousUrl" (printf "https://%s.%s.svc:8080" (include "ddpjob.name" .) .Release.Namespace)
  "namespace" .Release.Namespace
  "namespaces" .Values.namespaces
  "requestsPerSecond" .Values.operator.requestsPerSecond
  "burst" .Values.operator.burst
  "jobDefaults" (.Values.jobDefaults | default dict)
  "openShift" (or (.Values.openShift | default false) (.Capabilities.APIVersions.Has "security.openshift.io/v1"))
  "scrapeAnnotations" .Values.metrics.annotations
}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "ddpjob.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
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
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "ddpjob.selector" . | nindent 14 }}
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
              value: {{ toJson $settings | replace "$" "$$" | quote }}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: rendezvous, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: rendezvous, scheme: HTTPS}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: rendezvous, scheme: HTTPS}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ .Values.tls.existingSecret | default "ddpjob-operator-tls" }}
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              - {key: ca.crt, path: ca.crt}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ddpjob.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "ddpjob.selector" . | nindent 4 }}
    # The replica that holds the Lease puts this on its own pod.
    ddpjob.dev/leader: "true"
  ports:
    - {name: rendezvous, port: 8080, targetPort: rendezvous}
