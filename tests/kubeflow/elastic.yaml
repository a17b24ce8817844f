apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: kf-elastic
spec:
  elasticPolicy:
    rdzvBackend: c10d
    minReplicas: 1
    maxReplicas: 3
    nProcPerNode: 1
    maxRestarts: 10
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: pytorch
              image: ddpjob-trainer:0.1.0
              command: [python, -m, torch.distributed.run, -m, plain_ddp]
              env:
                - {name: PYTHONPATH, value: /scripts}
              volumeMounts:
                - {name: scripts, mountPath: /scripts}
          volumes:
            - name: scripts
              configMap: {name: kubeflow-scripts}
