# An elastic job: it carries on with one pod while the other is away, and the global batch stays the same.
apiVersion: ddpjob.dev/v1
kind: DDPJob
metadata:
  name: classifier
spec:
  module: ddpjob.examples.classifier
  nodes: 2
  minNodes: 1
  checkpoint:
    claimName: ddpjob-checkpoints
    everySteps: 100
