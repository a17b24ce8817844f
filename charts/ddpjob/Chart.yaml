apiVersion: v2
name: ddpjob
description: Runs PyTorch data-parallel training, where a fault costs seconds and never changes the result
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
