# In the form of `kubectl get configmaps,pytorchjobs -o yaml`, with Kubeflow's defaults filled in.
apiVersion: v1
kind: List
metadata: {resourceVersion: ""}
items:
- apiVersion: v1
  kind: ConfigMap
  metadata: {name: settings, namespace: vision, resourceVersion: "811", uid: 5d0c}
  data: {augment: "y", mode: "0o7"}
- apiVersion: kubeflow.org/v1
  kind: PyTorchJob
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"kubeflow.org/v1","kind":"PyTorchJob"}
    creationTimestamp: "2025-03-01T10:00:00Z"
    generation: 1
    labels: {team: vision, kueue.x-k8s.io/queue-name: research}
    name: resnet
    namespace: vision
    resourceVersion: "812"
    uid: 77aa
  spec:
    nprocPerNode: auto
    runPolicy:
      activeDeadlineSeconds: 7200
      cleanPodPolicy: None
      managedBy: kubeflow.org/training-operator
      suspend: false
      ttlSecondsAfterFinished: 0
    pytorchReplicaSpecs:
      Master: &role
        replicas: 1
        restartPolicy: OnFailure
        template:
          metadata: {creationTimestamp: null}
          spec:
            nodeSelector: {pool: a100}
            containers:
            - {name: shipper, image: shipper:2}
            - name: pytorch
              image: resnet:3
              command: [torchrun, train.py]
              ports:
              - {containerPort: 23456, name: pytorchjob-port, protocol: TCP}
              resources:
                limits: {nvidia.com/gpu: "8", memory: 64Gi}
                requests: {nvidia.com/gpu: "8"}
      Worker:
        <<: *role
        replicas: 3
  status:
    replicaStatuses: {Master: {active: 1}, Worker: {active: 3}}
