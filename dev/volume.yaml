# .cluster/volume on this machine, which every node has mounted.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: ddpjob-checkpoints
spec:
  capacity: {storage: 10Gi}
  accessModes: [ReadWriteMany]
  storageClassName: ""
  hostPath: {path: /ddpjob-volume}
  claimRef: {namespace: default, name: ddpjob-checkpoints}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ddpjob-checkpoints
  namespace: default
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  volumeName: ddpjob-checkpoints
  resources:
    requests: {storage: 10Gi}
