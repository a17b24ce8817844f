# A small Prometheus that finds pods by their prometheus.io annotations. dev/cluster adds the chart's alerts.
apiVersion: v1
kind: ServiceAccount
metadata: {name: prometheus, namespace: ddpjob-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: ddpjob-prometheus}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: ddpjob-prometheus}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ddpjob-prometheus}
subjects:
  - {kind: ServiceAccount, name: prometheus, namespace: ddpjob-system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: prometheus, namespace: ddpjob-system}
data:
  prometheus.yml: |
    global:
      scrape_interval: 2s
      evaluation_interval: 5s
    rule_files: [/alerts/alerts.yaml]
    scrape_configs:
      - job_name: pods
        honor_labels: true  # the operator's series name a job's namespace
        kubernetes_sd_configs:
          - role: pod
        relabel_configs:
          - source_labels:
              - __meta_kubernetes_pod_annotation_prometheus_io_scrape
              - __meta_kubernetes_pod_container_port_name
              - __meta_kubernetes_pod_phase
            regex: true;metrics;Running
            action: keep
          - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
          - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: prometheus, namespace: ddpjob-system}
spec:
  selector:
    matchLabels: {app: prometheus}
  template:
    metadata:
      labels: {app: prometheus}
      annotations: {checksum: "CONFIG_CHECKSUM"}  # Prometheus reads its files only when it starts
    spec:
      serviceAccountName: prometheus
      nodeSelector:
        node-role.kubernetes.io/control-plane: ""
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      securityContext: {runAsUser: 65534, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: prometheus
          image: PROMETHEUS_IMAGE
          imagePullPolicy: IfNotPresent
          args: [--config.file=/config/prometheus.yml, --storage.tsdb.path=/data]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          ports:
            - {name: web, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /-/ready, port: web}
            periodSeconds: 2
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: alerts, mountPath: /alerts}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: prometheus}}
        - {name: alerts, configMap: {name: prometheus-alerts}}
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: prometheus, namespace: ddpjob-system}
spec:
  selector: {app: prometheus}
  ports:
    - {name: web, port: 9090}
