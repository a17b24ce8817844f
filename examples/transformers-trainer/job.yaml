# A Hugging Face Trainer on two workers in one pod. In this folder:
#   ddpjob run job.yaml                          # on this machine, after `pip install -r requirements.txt`
#   ddpjob submit job.yaml -r requirements.txt   # ships the folder to a cluster, and installs in each pod
apiVersion: ddpjob.dev/v1
kind: DDPJob
metadata:
  name: transformers-trainer
spec:
  script: train.py
  workersPerNode: 2
  checkpoint:
    claimName: ddpjob-checkpoints
