# Learns y = 2*x1 - 3.5*x2 + 3.7 on two pods. `ddpjob run` takes this file too.
apiVersion: ddpjob.dev/v1
kind: DDPJob
metadata:
  name: linear-regression
spec:
  module: ddpjob.examples.linear_regression
  args: ["--epochs", "10"]
  nodes: 2
  checkpoint:
    claimName: ddpjob-checkpoints
