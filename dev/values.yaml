# On the control plane, so that the operator outlives any worker node that is paused or stopped.
operator:
  nodeSelector:
    node-role.kubernetes.io/control-plane: ""
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
