# MultiWorkerMirroredStrategy on two pods. In this folder:
#   ddpjob run job.yaml                          # on this machine, after `pip install -r requirements.txt`
#   ddpjob submit job.yaml -r requirements.txt   # ships the folder to a cluster, and installs in each pod
apiVersion: ddpjob.dev/v1
kind: DDPJob
metadata:
  name: tensorflow
spec:
  framework: tensorflow
  script: train.py
  nodes: 2
  checkpoint:
    claimName: ddpjob-checkpoints
    saveTimeoutSeconds: 5  # TensorFlow catches SIGTERM and trains on, so a planned stop takes all of this
