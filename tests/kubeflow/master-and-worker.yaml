# Plain python, which meets its peers through MASTER_ADDR and RANK.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: kf-plain
spec:
  runPolicy:
    backoffLimit: 2
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &template
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          containers:
            - name: pytorch
              image: ddpjob-trainer:0.1.0
              command: [python, /scripts/plain_ddp.py]
              args: ["--node=$(RANK)", "it's $$(RANK)", "$(UNSET)", "1e-3"]
              volumeMounts:
                - {name: scripts, mountPath: /scripts}
          volumes:
            - name: scripts
              configMap: {name: kubeflow-scripts}
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *template
