apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: tune
spec:
  runtimeRef: {name: team-torch}
  initializer:
    dataset: {storageUri: "s3://corpus/train"}
  trainer:
    command: [torchrun, tune.py]
    numNodes: 4
    env:
      - {name: LEVEL, value: debug}
    resourcesPerNode:
      limits: {amd.com/gpu: 2}
  podTemplateOverrides:
    - targetJobs: [{name: node}]
      spec:
        nodeSelector: {pool: mi300}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: team-torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {numProcPerNode: auto}
  podGroupPolicy:
    coscheduling: {scheduleTimeoutSeconds: 60}
  template:
    spec:
      failurePolicy: {maxRestarts: 3}
      network: {subdomain: team}
      replicatedJobs:
        - name: dataset-initializer
          template:
            spec:
              template:
                spec:
                  containers: [{name: dataset-initializer, image: fetch:1}]
        - name: node
          dependsOn: [{name: dataset-initializer, status: Complete}]
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                spec:
                  containers:
                    - name: node
                      image: team-torch:7
                      command: [pip, list]
                      env:
                        - {name: LEVEL, value: info}
                        - {name: CACHE, value: /data}
                      volumeMounts: [{name: data, mountPath: /data}]
                  volumes:
                    - name: data
                      persistentVolumeClaim: {claimName: corpus}
