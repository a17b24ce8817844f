# One process splits each batch over the pod's GPUs. With `gpusPerNode: 3`, 30 samples become 10, 10 and 10.
apiVersion: ddpjob.dev/v1
kind: DDPJob
metadata:
  name: data-parallel
spec:
  module: ddpjob.examples.data_parallel
  workersPerNode: 1
  gpusPerNode: 0
  checkpoint:
    claimName: ddpjob-checkpoints
