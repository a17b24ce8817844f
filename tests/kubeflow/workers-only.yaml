# Without a master, torchrun is told where to meet.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: kf-torchrun
spec:
  nprocPerNode: "2"
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              image: ddpjob-trainer:0.1.0
              command:
                - torchrun
                - --nnodes=2
                - --rdzv_backend=c10d
                - --rdzv_endpoint
                - kf-torchrun-worker-0:29400
                - /scripts/plain_ddp.py
              args: [--rate, $(RATE)]
              env:
                - {name: RATE, value: "1e-3"}
              volumeMounts:
                - {name: scripts, mountPath: /scripts}
          volumes:
            - name: scripts
              configMap: {name: kubeflow-scripts}
