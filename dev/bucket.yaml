# An S3 server for the kind cluster. Its data lasts as long as its pod. dev/bucket fills in the image.
apiVersion: v1
kind: Pod
metadata:
  name: s3
  labels: {app: s3}
spec:
  # On the control plane, so that it outlives any worker node that is paused or stopped.
  nodeName: ddpjob-control-plane
  terminationGracePeriodSeconds: 0
  containers:
    - name: s3
      image: S3_IMAGE
      imagePullPolicy: IfNotPresent
      args:
        [server, -dir=/data, -ip=127.0.0.1, -ip.bind=0.0.0.0, -master.telemetry=false, -master.peers=none,
         -master.volumeSizeLimitMB=256, -volume.max=100, -s3, -s3.port=8333, -s3.port.iceberg=0]
      env:
        - {name: AWS_ACCESS_KEY_ID, value: local-key}
        - {name: AWS_SECRET_ACCESS_KEY, value: local-secret}
        # A closed port, in place of the clouds' metadata addresses.
        - {name: AWS_METADATA_ENDPOINT, value: "http://127.0.0.1:1"}
        - {name: GCE_METADATA_HOST, value: "127.0.0.1:1"}
        - {name: GCE_METADATA_IP, value: "127.0.0.1:1"}
        - {name: AZURE_MSI_ENDPOINT, value: "http://127.0.0.1:1"}
      readinessProbe:
        tcpSocket: {port: 8333}
        periodSeconds: 1
---
apiVersion: v1
kind: Service
metadata: {name: s3}
spec:
  selector: {app: s3}
  ports:
    - {port: 8333}
