# Four processes in one pod train an LSTM autoencoder in shared memory.
apiVersion: ddpjob.dev/v1
kind: DDPJob
metadata:
  name: hogwild
spec:
  module: ddpjob.examples.hogwild_lstm
  args: ["--processes", "4"]
  checkpoint:
    claimName: ddpjob-checkpoints
