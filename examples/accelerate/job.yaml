# An Accelerate script on two pods, with no `accelerate launch`. In this folder:
#   ddpjob run job.yaml                          # on this machine, after `pip install -r requirements.txt`
#   ddpjob submit job.yaml -r requirements.txt   # ships the folder to a cluster, and installs in each pod
apiVersion: ddpjob.dev/v1
kind: DDPJob
metadata:
  name: accelerate
spec:
  script: train.py
  nodes: 2
  checkpoint:
    claimName: ddpjob-checkpoints
