# Generated from operator/ddpjob_operator/spec by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ddpjobs.ddpjob.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: ddpjob.dev
  scope: Namespaced
  names:
    kind: DDPJob
    plural: ddpjobs
    singular: ddpjob
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Nodes
      type: integer
      jsonPath: .spec.nodes
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Reason
      type: string
      jsonPath: .status.reason
      priority: 1
    - name: Steps/s
      type: number
      jsonPath: .status.progress.stepsPerSecond
      priority: 1
    - name: Protection
      type: string
      jsonPath: .status.protection
      priority: 1
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.nodes
        statusReplicasPath: .status.nodes
    schema:
      openAPIV3Schema:
        description: A PyTorch data-parallel training job.
        type: object
        required:
        - spec
        properties:
          spec:
            description: What to run, and how to keep it running.
            type: object
            properties:
              image:
                type: string
                description: 'Any image with python3 (3.10 or later) and, for a PyTorch script or module, torch 2.6 or later.
                  Default: the chart''s trainer image.'
                pattern: ^[^\x00]*$
                minLength: 1
                maxLength: 1024
              script:
                type: string
                description: A Python file to run on every worker. Set exactly one of script, module and command.
                pattern: ^[^\x00]*$
                minLength: 1
                maxLength: 1024
              module:
                type: string
                description: A Python module to run on every worker, as with python -m.
                pattern: ^[^\x00]*$
                minLength: 1
                maxLength: 1024
              command:
                type: array
                description: A program to run once on every node, as given. It gets MASTER_ADDR, MASTER_PORT, WORLD_SIZE and
                  RANK, which count nodes, and torchrun's PET_* variables.
                minItems: 1
                maxItems: 256
                items:
                  type: string
                  pattern: ^[^\x00]*$
                  maxLength: 4096
              framework:
                type: string
                description: pytorch or tensorflow. With tensorflow each node runs one worker, which gets TF_CONFIG in place
                  of torchrun's variables, and the job needs no torch.
                default: pytorch
                enum:
                - pytorch
                - tensorflow
              args:
                type: array
                description: Arguments for the script, module or command. They reach it exactly as written.
                default: []
                maxItems: 256
                items:
                  type: string
                  pattern: ^[^\x00]*$
                  maxLength: 4096
              env:
                type: array
                description: Environment variables, as in a container.
                default: []
                maxItems: 256
                items:
                  type: object
                  required:
                  - name
                  properties:
                    name:
                      type: string
                      description: The variable's name.
                      pattern: ^[ -<>-~]+$
                      maxLength: 253
                    value:
                      type: string
                      description: Its value. As in a container, $(NAME) stands for an earlier variable.
                      pattern: ^[^\x00]*$
                      maxLength: 32768
                    valueFrom:
                      type: object
                      description: 'Its source, as in a container: secretKeyRef, configMapKeyRef, fieldRef or resourceFieldRef.'
                      x-kubernetes-preserve-unknown-fields: true
              code:
                type: object
                description: Files that appear in the working directory, so that a change needs no new image.
                required:
                - configMap
                properties:
                  configMap:
                    type: string
                    description: A ConfigMap in the job's namespace. It is copied when the job starts, so later edits do not
                      reach the job.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    maxLength: 253
                  archive:
                    type: object
                    description: 'Set by `ddpjob submit`: the code is a .tar.gz of a folder, in parts, and is not copied.'
                    required:
                    - parts
                    - sha256
                    properties:
                      parts:
                        type: integer
                        description: Part 0 is in configMap, and part n in <configMap>-<n>. Each is under the key part-<n,
                          in two digits>.
                        minimum: 1
                        maximum: 64
                      sha256:
                        type: string
                        description: Of the whole archive, so that a replaced pod runs what its peers run.
                        pattern: ^[0-9a-f]{64}$
                        maxLength: 64
                  requirements:
                    type: string
                    description: A requirements.txt among the files, which pip installs once in each pod, on top of the image's
                      packages.
                    pattern: ^[^\x00]*$
                    minLength: 1
                    maxLength: 1024
              nodes:
                type: integer
                description: How many pods train together. kubectl scale changes it.
                default: 1
                minimum: 1
                maximum: 1024
              minNodes:
                type: integer
                description: 'The job carries on with this many nodes while others are away. Default: nodes.'
                minimum: 1
                maximum: 1024
              spares:
                type: integer
                description: More pods, which wait with torch imported and take a lost node's place at once. Each holds a
                  node's resources, and counts in quotas and gangs.
                default: 0
                minimum: 0
                maximum: 64
              preflight:
                type: boolean
                description: 'Check each new pod before it trains, and a suspect one after a fault. One that is broken, computes
                  wrongly or is far slower than its peers is replaced. It needs a PyTorch script or module. Default: true
                  if there are spares.'
              gpusPerNode:
                type: integer
                description: GPUs for each pod. With 0 the job trains on CPUs.
                default: 0
                minimum: 0
                maximum: 256
              gpuResourceName:
                type: string
                description: The extended resource that stands for a GPU, and the key of the taint that GPU pods tolerate.
                default: nvidia.com/gpu
                pattern: ^[^\x00]*$
                minLength: 1
                maxLength: 1024
              workersPerNode:
                type: integer
                description: 'Training processes in each pod. Default: gpusPerNode, or 1. Always 1 with tensorflow.'
                minimum: 1
                maximum: 256
              resources:
                type: object
                description: Requests and limits of the trainer container, as in a container. GPUs go under gpusPerNode.
                default: {}
                x-kubernetes-preserve-unknown-fields: true
              warmStart:
                type: boolean
                description: Fork workers from a process that has imported torch and run the script's leading imports. With
                  false each attempt starts new interpreters, for scripts that must set something before torch is imported.
                  TensorFlow is imported anew either way.
                default: true
              protect:
                type: string
                description: With auto, each worker of a script or module gets a seed, its optimizer steps are watched, and
                  Trainer and Lightning resume exactly. With "off" (in quotes, or YAML reads it as false) nothing is set up.
                  A script's own calls to the library work either way.
                default: auto
                enum:
                - auto
                - 'off'
              checkpoint:
                type: object
                description: Where and how often the job saves.
                default: {}
                properties:
                  claimName:
                    type: string
                    description: A PersistentVolumeClaim that all the job's pods can mount. Without one, checkpoints end with
                      their pod.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    maxLength: 253
                  uri:
                    type: string
                    description: 'The job''s output folder in a bucket, in place of a claim: s3://bucket/folder, gs://bucket/folder
                      or az://container/folder. The job resumes what it holds.'
                    pattern: ^[^\x00]*$
                    minLength: 1
                    maxLength: 1024
                  secretName:
                    type: string
                    description: A Secret whose entries become the pods' variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL.
                      Without one, a bucket is reached with the pod's own identity.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    maxLength: 253
                  path:
                    type: string
                    description: 'The job''s output folder on the volume, or below uri. A given path resumes what it holds.
                      Default on a volume: <name>-<start of uid>.'
                    pattern: ^[^\x00]*$
                    minLength: 1
                    maxLength: 1024
                  initFrom:
                    type: string
                    description: A checkpoint's folder or an exported file, on the volume or as a URI, whose weights the first
                      start takes.
                    pattern: ^[^\x00]*$
                    minLength: 1
                    maxLength: 1024
                  fromStep:
                    type: integer
                    description: Resume from the checkpoint of this step, and set the later ones aside. `ddpjob retry --from-step`
                      sets it.
                    minimum: 1
                    maximum: 2147483647
                  everySeconds:
                    type: integer
                    description: 'Commit a checkpoint this often. 0: not by time.'
                    default: 300
                    minimum: 0
                    maximum: 2147483647
                  everySteps:
                    type: integer
                    description: 'Also commit a checkpoint every this many steps. 0: not by steps.'
                    default: 0
                    minimum: 0
                    maximum: 2147483647
                  keep:
                    type: integer
                    description: How many checkpoints stay on the volume. Named checkpoints do not count.
                    default: 3
                    minimum: 1
                    maximum: 2147483647
                  saveTimeoutSeconds:
                    type: integer
                    description: How long a planned stop waits for the workers to save. The pod's grace period is 30 s more,
                      for the commit.
                    default: 60
                    minimum: 0
                    maximum: 86400
              failurePolicy:
                type: object
                description: When the job restarts, and when it gives up.
                default:
                  onRepeatedError: auto
                properties:
                  maxRestarts:
                    type: integer
                    description: How many crashes and hangs the job survives. Lost pods, lost nodes and resizes do not count.
                    default: 5
                    minimum: 0
                    maximum: 2147483647
                  restartWindowSeconds:
                    type: integer
                    description: 'Only restarts within this many seconds before a crash count toward maxRestarts, which may
                      then be 100 at most. Default: all of the job''s restarts count.'
                    minimum: 1
                    maximum: 2147483647
                  onRepeatedError:
                    type: string
                    description: 'For an exception that comes a third time at the same step with the same traceback. fail:
                      the job fails. restart: it counts as any crash does. auto: fail, unless maxRestarts is other than 5.
                      Unset, it is auto without maxRestarts and restart with it. On a cluster, any other field of failurePolicy
                      makes the API server fill in maxRestarts.'
                    enum:
                    - auto
                    - fail
                    - restart
                  fatalExitCodes:
                    type: array
                    description: Exit codes that fail the job at once. A signal counts as 128 plus its number.
                    default: []
                    maxItems: 255
                    items:
                      type: integer
                      minimum: 1
                      maximum: 255
                  hangTimeoutSeconds:
                    type: integer
                    description: 'A job has stalled when no worker has made progress for this long, counted from the first
                      step on. One that uses the library is then restarted. 0: never.'
                    default: 600
                    minimum: 0
                    maximum: 2147483647
                  restartOnStall:
                    type: boolean
                    description: Also restart a job whose ranks are all stuck inside a step, and a watched script that makes
                      no step. A long step or evaluation can look like that, so by default these only get an event, and their
                      stacks are stored.
                    default: false
                  startTimeoutSeconds:
                    type: integer
                    description: 'Fail, and free the pods, when the job has waited this long for enough of them: at its start
                      or after a fault. Time in a queue does not count. 0: never.'
                    default: 900
                    minimum: 0
                    maximum: 2147483647
                  storageTimeoutSeconds:
                    type: integer
                    description: 'Fail when a volume that does not answer has held the job up for this long. It also limits
                      how long a planned stop keeps its pods for a commit that the volume refuses, and how long a job that
                      must fail waits for its bucket. 0: never.'
                    default: 600
                    minimum: 0
                    maximum: 2147483647
              scheduling:
                type: object
                description: Queues and gang schedulers.
                default: {}
                properties:
                  queue:
                    type: string
                    description: A Kueue LocalQueue, which admits all the job's pods together. The job cannot be elastic.
                    default: ''
                    pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$
                    maxLength: 63
                  gang:
                    type: string
                    description: 'A gang scheduler, which places minNodes pods and the spares together or none: volcano or
                      coscheduling.'
                    default: ''
                    enum:
                    - ''
                    - volcano
                    - coscheduling
                  volcanoQueue:
                    type: string
                    description: 'With gang: volcano, the Queue of the job''s PodGroup. Default: Volcano''s queue named default.'
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    maxLength: 253
              activeDeadlineSeconds:
                type: integer
                description: 'Save and fail once the job has been active for this long. Time in a queue or suspended does
                  not count. 0: never.'
                default: 0
                minimum: 0
                maximum: 2147483647
              ttlSecondsAfterFinished:
                type: integer
                description: 'Delete the job and its pods this long after it has succeeded or failed. Default: never.'
                minimum: 0
                maximum: 2147483647
              suspend:
                type: boolean
                description: With true the job stops between two steps, saves and frees its pods. With false again it resumes.
                default: false
              podTemplate:
                type: object
                description: The metadata and spec of a pod template, merged into every pod, lists by name. The container
                  named trainer is the job's.
                default: {}
                x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - rule: '[has(self.script), has(self.module), has(self.command)].exists_one(given, given)'
              message: set exactly one of script, module and command
            - rule: '!has(self.minNodes) || self.minNodes <= self.nodes'
              message: 'must not be above nodes: lower minNodes first'
              fieldPath: .minNodes
            - rule: self.scheduling.queue == '' || !has(self.minNodes) || self.minNodes >= self.nodes
              message: 'cannot go with minNodes below nodes, since Kueue admits a group of a fixed size: remove one of them'
              fieldPath: .scheduling.queue
            - rule: '!has(self.scheduling.volcanoQueue) || self.scheduling.gang == ''volcano'''
              message: 'is read only by Volcano: set scheduling.gang to volcano, or use scheduling.queue for Kueue'
              fieldPath: .scheduling.volcanoQueue
            - rule: self.framework != 'tensorflow' || !has(self.workersPerNode) || self.workersPerNode == 1
              message: 'must be 1 with framework tensorflow, where one worker takes all of a node''s GPUs: remove it, or raise
                nodes'
              fieldPath: .workersPerNode
            - rule: '!has(self.preflight) || !self.preflight || (self.framework == ''pytorch'' && !has(self.command))'
              message: 'needs a PyTorch script or module, since the checks run in torch: remove it'
              fieldPath: .preflight
            - rule: '!has(self.checkpoint.uri) || self.checkpoint.uri.matches(r''^(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9._-]*(/[.]*[^/.?#\\\x00-\x1f\x7f][^/?#\\\x00-\x1f\x7f]*)*/?$'')'
              message: must be s3://bucket/folder, gs://bucket/folder or az://container/folder. Keys and an endpoint go into
                the Secret of checkpoint.secretName
              fieldPath: .checkpoint.uri
            - rule: '!has(self.checkpoint.uri) || !has(self.checkpoint.claimName)'
              message: 'cannot go with checkpoint.claimName, since a job has one output folder: remove one of them'
              fieldPath: .checkpoint.uri
            - rule: '!has(self.failurePolicy.restartWindowSeconds) || self.failurePolicy.maxRestarts <= 100'
              message: 'must be 100 at most with restartWindowSeconds: lower it, and shorten the window'
              fieldPath: .failurePolicy.maxRestarts
            - rule: '!has(self.checkpoint.path) || !self.checkpoint.path.matches(''^/|(^|/)[.][.](/|$)'')'
              message: 'must stay on the volume: give a relative path without ''..'''
              fieldPath: .checkpoint.path
            - rule: '!has(self.checkpoint.initFrom) || !self.checkpoint.initFrom.matches(''^/|(^|/)[.][.](/|$)'')'
              message: 'must stay on the volume: give a relative path without ''..'''
              fieldPath: .checkpoint.initFrom
            - rule: 'has(self.image) ? has(oldSelf.image) && self.image == oldSelf.image : !has(oldSelf.image)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .image
              reason: FieldValueForbidden
            - rule: 'has(self.script) ? has(oldSelf.script) && self.script == oldSelf.script : !has(oldSelf.script)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .script
              reason: FieldValueForbidden
            - rule: 'has(self.module) ? has(oldSelf.module) && self.module == oldSelf.module : !has(oldSelf.module)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .module
              reason: FieldValueForbidden
            - rule: 'has(self.command) ? has(oldSelf.command) && self.command == oldSelf.command : !has(oldSelf.command)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .command
              reason: FieldValueForbidden
            - rule: 'has(self.framework) ? has(oldSelf.framework) && self.framework == oldSelf.framework : !has(oldSelf.framework)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .framework
              reason: FieldValueForbidden
            - rule: 'has(self.args) ? has(oldSelf.args) && self.args == oldSelf.args : !has(oldSelf.args)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .args
              reason: FieldValueForbidden
            - rule: 'has(self.env) ? has(oldSelf.env) && self.env == oldSelf.env : !has(oldSelf.env)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .env
              reason: FieldValueForbidden
            - rule: 'has(self.code) ? has(oldSelf.code) && self.code == oldSelf.code : !has(oldSelf.code)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .code
              reason: FieldValueForbidden
            - rule: 'has(self.gpusPerNode) ? has(oldSelf.gpusPerNode) && self.gpusPerNode == oldSelf.gpusPerNode : !has(oldSelf.gpusPerNode)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .gpusPerNode
              reason: FieldValueForbidden
            - rule: 'has(self.gpuResourceName) ? has(oldSelf.gpuResourceName) && self.gpuResourceName == oldSelf.gpuResourceName
                : !has(oldSelf.gpuResourceName)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .gpuResourceName
              reason: FieldValueForbidden
            - rule: 'has(self.workersPerNode) ? has(oldSelf.workersPerNode) && self.workersPerNode == oldSelf.workersPerNode
                : !has(oldSelf.workersPerNode)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .workersPerNode
              reason: FieldValueForbidden
            - rule: 'has(self.resources) ? has(oldSelf.resources) && self.resources == oldSelf.resources : !has(oldSelf.resources)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .resources
              reason: FieldValueForbidden
            - rule: 'has(self.warmStart) ? has(oldSelf.warmStart) && self.warmStart == oldSelf.warmStart : !has(oldSelf.warmStart)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .warmStart
              reason: FieldValueForbidden
            - rule: 'has(self.protect) ? has(oldSelf.protect) && self.protect == oldSelf.protect : !has(oldSelf.protect)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .protect
              reason: FieldValueForbidden
            - rule: 'has(self.checkpoint) ? has(oldSelf.checkpoint) && self.checkpoint == oldSelf.checkpoint : !has(oldSelf.checkpoint)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .checkpoint
              reason: FieldValueForbidden
            - rule: 'has(self.scheduling) ? has(oldSelf.scheduling) && self.scheduling == oldSelf.scheduling : !has(oldSelf.scheduling)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .scheduling
              reason: FieldValueForbidden
            - rule: 'has(self.podTemplate) ? has(oldSelf.podTemplate) && self.podTemplate == oldSelf.podTemplate : !has(oldSelf.podTemplate)'
              message: 'is fixed once the job exists: delete the job and apply it again. Only nodes, minNodes, spares, preflight,
                suspend, failurePolicy, activeDeadlineSeconds, ttlSecondsAfterFinished may change'
              fieldPath: .podTemplate
              reason: FieldValueForbidden
          status:
            description: What the job is doing.
            type: object
            properties:
              phase:
                type: string
                description: Pending, Running, Restarting, Suspended, Succeeded or Failed. The last two are final.
                enum:
                - Pending
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
              reason:
                type: string
                description: Why the job is in that phase, in one word.
              message:
                type: string
                description: Why the job is in that phase, for a person.
              conditions:
                type: array
                description: Standard conditions, as for kubectl wait --for=condition=Succeeded.
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  properties:
                    type:
                      type: string
                      description: Running, Suspended, Succeeded, Failed, CheckpointsWritten or Stalled.
                    status:
                      type: string
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                    reason:
                      type: string
                      description: Why, in one word.
                    message:
                      type: string
                      description: Why, for a person.
                    lastTransitionTime:
                      type: string
                      format: date-time
                      description: When `status` last changed.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              observedGeneration:
                type: integer
                description: The generation of the spec that this status answers.
              attempt:
                type: integer
                description: The number of the current or last attempt, from 1.
              restarts:
                type: integer
                description: Restarts that count toward maxRestarts, also those that have left restartWindowSeconds.
              nodes:
                type: integer
                description: Nodes in the current attempt.
              spares:
                type: array
                description: The spare pods, and whether each is ready.
                items:
                  type: object
                  required:
                  - pod
                  - ready
                  properties:
                    pod:
                      type: string
                      description: Its pod.
                    node:
                      type: string
                      description: The cluster node of that pod.
                    ready:
                      type: boolean
                      description: It could take a node's place at once.
                    message:
                      type: string
                      description: Why it could not.
              failedChecks:
                type: array
                description: The last 8 pods that have failed a node check, oldest first.
                items:
                  type: object
                  required:
                  - pod
                  - message
                  - time
                  properties:
                    pod:
                      type: string
                      description: The pod.
                    node:
                      type: string
                      description: The cluster node of that pod.
                    message:
                      type: string
                      description: What the check has found.
                    time:
                      type: string
                      format: date-time
                      description: When.
              outputPath:
                type: string
                description: The job's output folder on the volume.
              startTime:
                type: string
                format: date-time
                description: When the first attempt was opened.
              completionTime:
                type: string
                format: date-time
                description: When the job succeeded or failed.
              protection:
                type: string
                description: 'Exact: a fault does not change the result. Watched: steps and stalls are seen, but a fault may
                  change the result. None: the job is only restarted.'
                enum:
                - Exact
                - Watched
                - None
              protectionReason:
                type: string
                description: Why that is so.
              progress:
                type: object
                description: How far training is. Unset while `protection` is None.
                required:
                - step
                - epoch
                - metrics
                properties:
                  step:
                    type: integer
                    description: Finished steps, with those of the script's earlier runs.
                  epoch:
                    type: integer
                    description: Finished epochs.
                  metrics:
                    type: object
                    description: The last values given to run.report, each from the lowest rank that gave one. NaN and infinity
                      are strings.
                    x-kubernetes-preserve-unknown-fields: true
                  totalSteps:
                    type: integer
                    description: The step at which the script's current loop will end, where that is known.
                  stepsPerSecond:
                    type: number
                    description: Over the last ten seconds, or the last step if that took longer.
              lastCheckpoint:
                type: object
                description: The newest checkpoint on the volume. Needs the library.
                required:
                - step
                - path
                properties:
                  step:
                    type: integer
                    description: The step that it holds, counted as in `progress`.
                  path:
                    type: string
                    description: Its folder on the volume.
              lastCheckpointTime:
                type: string
                format: date-time
                description: When the operator heard of that checkpoint.
              lastFailure:
                type: object
                description: The first cause of the last fault.
                required: &id001
                - reason
                - summary
                - message
                properties:
                  reason:
                    type: string
                    description: WorkerCrashed, OOMKilled, CUDAOutOfMemory, NCCLError, ECCError, Hung, Preempted, PodLost,
                      NodeLost, DiskLimitExceeded, AgentCrashed or SetupFailed.
                  summary:
                    type: string
                    description: What happened, in one line.
                  message:
                    type: string
                    description: The end of the traceback, or what else is known.
                  attempt:
                    type: integer
                    description: The attempt that it ended.
                  time:
                    type: string
                    format: date-time
                    description: When that attempt ended.
                  rank:
                    type: integer
                    description: The rank that failed first.
                  pod:
                    type: string
                    description: Its pod.
                  node:
                    type: string
                    description: The cluster node of that pod.
                  exitCode:
                    type: integer
                    description: The process's exit code. A signal counts as 128 plus its number.
                  cutOff:
                    type: string
                    description: The ranks that then failed for a broken connection, as in "ranks 0, 2-7". Their tracebacks
                      are in `logs/`.
              attempts:
                type: array
                description: The last 20 attempts, oldest first.
                items:
                  type: object
                  required:
                  - attempt
                  - nodes
                  - startTime
                  properties:
                    attempt:
                      type: integer
                      description: Its number.
                    nodes:
                      type: integer
                      description: Its size.
                    startTime:
                      type: string
                      format: date-time
                      description: When it was opened.
                    endTime:
                      type: string
                      format: date-time
                      description: When its last worker was gone.
                    firstStep:
                      type: integer
                      description: The step that it resumed at.
                    lastStep:
                      type: integer
                      description: The step that it had reached when it ended.
                    reason:
                      type: string
                      description: 'Why it ended: Succeeded, a reason of lastFailure, or Suspending, Resizing, PodLeaving,
                        DeadlineExceeded or StorageTimeout.'
                    summary:
                      type: string
                      description: The fault that ended it, in one line.
              restartsByReason:
                type: object
                description: How often an attempt was followed by another, by the reason of its end, whether that counted
                  or not.
                additionalProperties:
                  type: integer
              goodput:
                type: object
                description: Where the job's time has gone. Time in a queue or suspended is left out. Needs the library.
                properties:
                  ratio:
                    type: number
                    description: usefulSeconds over wallSeconds.
                  wallSeconds:
                    type: number
                    description: 'The sum of the six parts: the time that the job has been active, up to rank 0''s last report.'
                  usefulSeconds:
                    type: number
                    description: Steps that were done for the first time, and the script's own work between and after them.
                  startupSeconds:
                    type: number
                    description: Up to the training loop, at the first start and after a suspension, and the exit of the workers.
                  dataSeconds:
                    type: number
                    description: Rank 0 waited for its training loader.
                  snapshotSeconds:
                    type: number
                    description: Rank 0 took snapshots, or waited for a commit.
                  recoverySeconds:
                    type: number
                    description: From the last progress before a fault or a resize, until the next attempt was in its loop.
                  repeatedSeconds:
                    type: number
                    description: Steps that an earlier attempt had done already.
              lastRecoverySeconds:
                type: number
                description: What the last fault or resize added to goodput.recoverySeconds.
              stragglers:
                type: array
                description: Up to 8 ranks that are steadily slower than the others, slowest first.
                items:
                  type: object
                  required:
                  - rank
                  - pod
                  - slowdown
                  properties:
                    rank:
                      type: integer
                      description: The rank.
                    pod:
                      type: string
                      description: Its pod.
                    node:
                      type: string
                      description: The cluster node of that pod.
                    slowdown:
                      type: number
                      description: Its own time for a step, over that of the median rank.
              breakpoints:
                type: array
                description: Up to 16 ranks that wait in the debugger.
                items:
                  type: object
                  required:
                  - rank
                  - place
                  properties:
                    rank:
                      type: integer
                      description: The rank.
                    place:
                      type: string
                      description: The file and the line, and the exception if one has opened the debugger.
              initialNodes:
                type: integer
                description: '`nodes` at the first attempt, which fixes the default global batch.'
              images:
                type: object
                description: The images that the job started with.
                required:
                - trainer
                properties:
                  trainer:
                    type: string
                    description: 'What the trainer container runs: by digest, once a pod has pulled it from a registry.'
                  agent:
                    type: string
                    description: Where the init container copies the agent from. Unset for the chart's trainer image, which
                      has it.
              pods:
                type: array
                description: 'The operator''s own: the pod for each node in rank order, and then the spares.'
                items:
                  type: object
                  required:
                  - name
                  - since
                  properties:
                    name:
                      type: string
                      description: Stored before the pod is created, so that no operator creates it twice.
                    since:
                      type: string
                      format: date-time
                      description: When the name was chosen.
                    seen:
                      type: boolean
                      description: The pod has existed. If it is missing, it was deleted.
                    readySince:
                      type: string
                      format: date-time
                      description: When its agent could first have started workers.
                    failedStarts:
                      type: integer
                      description: How many of its predecessors in a row ended before they trained.
                    spare:
                      type: boolean
                      description: It waits to take a node's place.
                    index:
                      type: integer
                      description: 'The number in its name and its label, which it keeps when it changes places. Default:
                        its place in the list.'
                    dropped:
                      type: string
                      description: Why it is being deleted. Kueue takes a successor only once it has ended.
                    check:
                      type: object
                      description: Set once it is ready, in a job with node checks.
                      required:
                      - state
                      properties:
                        state:
                          type: string
                          description: 'Skipped: it trains with no check passed. It cannot run one, has trained already, or
                            is slow and was kept.'
                          enum:
                          - Due
                          - Passed
                          - Failed
                          - Skipped
                        message:
                          type: string
                          description: Why it has failed.
                        productSeconds:
                          type: number
                          description: Its best time for the matrix product.
                        allReduceSeconds:
                          type: number
                          description: Its best time for the all-reduce.
                        ownFindings:
                          type: integer
                          description: How often its product has failed or was slow, since it last passed.
                        linkFindings:
                          type: integer
                          description: The same for its all-reduce.
                        partners:
                          type: array
                          description: The other pods in the last of those.
                          items:
                            type: string
                    failedChecks:
                      type: integer
                      description: How many pods in a row have failed their check in its place.
              podsNamed:
                type: integer
                description: 'The operator''s own: how many pod names the job has used.'
              podGroup:
                type: string
                description: 'The operator''s own: the Kueue pod group of those pods.'
              checkRounds:
                type: integer
                description: 'The operator''s own: how many rounds of node checks have begun.'
              checkGroups:
                type: array
                description: 'The operator''s own: the pods in the round that is open.'
                items:
                  type: object
                  required:
                  - pods
                  - address
                  - port
                  properties:
                    pods:
                      type: array
                      description: They do one all-reduce together.
                      items:
                        type: string
                    address:
                      type: string
                      description: The first pod's IP address.
                    port:
                      type: integer
                      description: Where they meet, on that pod.
              clock:
                type: object
                description: 'The operator''s own: what the time limits count.'
                properties:
                  firstActive:
                    type: string
                    format: date-time
                    description: When the job's time began to count, which is before its pods started.
                  activeSeconds:
                    type: number
                    description: Time toward activeDeadlineSeconds, before activeSince.
                  activeSince:
                    type: string
                    format: date-time
                    description: Unset while the job is queued, suspended or finished.
                  waitingSince:
                    type: string
                    format: date-time
                    description: When the wait for the next attempt began, for startTimeoutSeconds.
                  storageWaitSince:
                    type: string
                    format: date-time
                    description: When storage began to hold the job up, for storageTimeoutSeconds.
              currentAttempt:
                type: object
                description: 'The operator''s own: the attempt that is open.'
                required:
                - members
                - masterPort
                - startTime
                properties:
                  members:
                    type: array
                    description: In rank order.
                    items:
                      type: object
                      required:
                      - pod
                      - address
                      properties:
                        pod:
                          type: string
                          description: The pod's name.
                        address:
                          type: string
                          description: Its IP address.
                        port:
                          type: integer
                          description: Where its worker listens, in a tensorflow job.
                        echoPort:
                          type: integer
                          description: Where its agent answers its neighbours' pings.
                        node:
                          type: string
                          description: The cluster node that it runs on.
                        missed:
                          type: string
                          description: How both the operator and another member have lost it.
                          enum:
                          - closed
                          - unanswered
                        finished:
                          type: boolean
                          description: All its workers have succeeded.
                        loss:
                          type: object
                          description: Why it is leaving the attempt, or has left.
                          required: *id001
                          properties:
                            reason:
                              type: string
                              description: WorkerCrashed, OOMKilled, CUDAOutOfMemory, NCCLError, ECCError, Hung, Preempted,
                                PodLost, NodeLost, DiskLimitExceeded, AgentCrashed or SetupFailed.
                            summary:
                              type: string
                              description: What happened, in one line.
                            message:
                              type: string
                              description: The end of the traceback, or what else is known.
                            attempt:
                              type: integer
                              description: The attempt that it ended.
                            time:
                              type: string
                              format: date-time
                              description: When that attempt ended.
                            rank:
                              type: integer
                              description: The rank that failed first.
                            pod:
                              type: string
                              description: Its pod.
                            node:
                              type: string
                              description: The cluster node of that pod.
                            exitCode:
                              type: integer
                              description: The process's exit code. A signal counts as 128 plus its number.
                            cutOff:
                              type: string
                              description: The ranks that then failed for a broken connection, as in "ranks 0, 2-7". Their
                                tracebacks are in `logs/`.
                        gone:
                          type: boolean
                          description: Nothing more is awaited from it.
                  masterPort:
                    type: integer
                    description: Where the workers meet, on the first member.
                  startTime:
                    type: string
                    format: date-time
                    description: When it was opened.
                  ending:
                    type: object
                    description: Set once it is being ended.
                    required:
                    - step
                    - since
                    properties:
                      step:
                        type: string
                        description: 'stop: saving at a planned stop. blame: waiting to hear the cause. dump: taking stacks.
                          kill: ending workers.'
                        enum:
                        - stop
                        - blame
                        - dump
                        - kill
                      since:
                        type: string
                        format: date-time
                        description: When that began.
                      planned:
                        type: string
                        description: The reason for a planned stop.
                        enum:
                        - Resizing
                        - Suspending
                        - PodLeaving
                        - DeadlineExceeded
                        - StorageTimeout
                      saver:
                        type: string
                        description: The pod that saves at a planned stop.
                      problem:
                        type: string
                        description: For StorageTimeout, what the job has waited for.
                      killChecks:
                        type: integer
                        description: How often, at least 10 s apart, the operator has found the kill unfinished.
                      checked:
                        type: string
                        format: date-time
                        description: When it last did.
                  goodputBefore:
                    type: object
                    description: The job's time up to the opening. Rank 0's report of this attempt is added to it.
                    properties:
                      ratio:
                        type: number
                        description: usefulSeconds over wallSeconds.
                      wallSeconds:
                        type: number
                        description: 'The sum of the six parts: the time that the job has been active, up to rank 0''s last
                          report.'
                      usefulSeconds:
                        type: number
                        description: Steps that were done for the first time, and the script's own work between and after
                          them.
                      startupSeconds:
                        type: number
                        description: Up to the training loop, at the first start and after a suspension, and the exit of the
                          workers.
                      dataSeconds:
                        type: number
                        description: Rank 0 waited for its training loader.
                      snapshotSeconds:
                        type: number
                        description: Rank 0 took snapshots, or waited for a commit.
                      recoverySeconds:
                        type: number
                        description: From the last progress before a fault or a resize, until the next attempt was in its
                          loop.
                      repeatedSeconds:
                        type: number
                        description: Steps that an earlier attempt had done already.
                  recovers:
                    type: boolean
                    description: Its start is part of a recovery.
              recovery:
                type: object
                description: 'The operator''s own: what the failure rules remember.'
                properties:
                  furthestStep:
                    type: integer
                    description: The furthest step that an ended attempt reached.
                  onlyWatched:
                    type: boolean
                    description: The steps in `progress` are counted by the observer, and say nothing about where an attempt
                      resumes.
                  setbacks:
                    type: integer
                    description: Faults since the last new step. They set the back-off.
                  crashes:
                    type: integer
                    description: Crashes in a row without a new step.
                  restartTimes:
                    type: array
                    description: Of the last 100 restarts that count, for restartWindowSeconds.
                    items:
                      type: string
                      format: date-time
                  firstCrash:
                    type: object
                    description: The first of the crashes in a row.
                    required: *id001
                    properties:
                      reason:
                        type: string
                        description: WorkerCrashed, OOMKilled, CUDAOutOfMemory, NCCLError, ECCError, Hung, Preempted, PodLost,
                          NodeLost, DiskLimitExceeded, AgentCrashed or SetupFailed.
                      summary:
                        type: string
                        description: What happened, in one line.
                      message:
                        type: string
                        description: The end of the traceback, or what else is known.
                      attempt:
                        type: integer
                        description: The attempt that it ended.
                      time:
                        type: string
                        format: date-time
                        description: When that attempt ended.
                      rank:
                        type: integer
                        description: The rank that failed first.
                      pod:
                        type: string
                        description: Its pod.
                      node:
                        type: string
                        description: The cluster node of that pod.
                      exitCode:
                        type: integer
                        description: The process's exit code. A signal counts as 128 plus its number.
                      cutOff:
                        type: string
                        description: The ranks that then failed for a broken connection, as in "ranks 0, 2-7". Their tracebacks
                          are in `logs/`.
                  repeatedError:
                    type: object
                    description: The last exception.
                    required:
                    - step
                    - traceback
                    - times
                    properties:
                      step:
                        type: integer
                        description: The steps that the rank had finished.
                      traceback:
                        type: string
                        description: A hash of its frames and of its class.
                      times:
                        type: integer
                        description: How often it has come, with no other exception in between.
                  unexplained:
                    type: object
                    description: The loss of a pod whose end Kubernetes has not reported yet.
                    required: *id001
                    properties:
                      reason:
                        type: string
                        description: WorkerCrashed, OOMKilled, CUDAOutOfMemory, NCCLError, ECCError, Hung, Preempted, PodLost,
                          NodeLost, DiskLimitExceeded, AgentCrashed or SetupFailed.
                      summary:
                        type: string
                        description: What happened, in one line.
                      message:
                        type: string
                        description: The end of the traceback, or what else is known.
                      attempt:
                        type: integer
                        description: The attempt that it ended.
                      time:
                        type: string
                        format: date-time
                        description: When that attempt ended.
                      rank:
                        type: integer
                        description: The rank that failed first.
                      pod:
                        type: string
                        description: Its pod.
                      node:
                        type: string
                        description: The cluster node of that pod.
                      exitCode:
                        type: integer
                        description: The process's exit code. A signal counts as 128 plus its number.
                      cutOff:
                        type: string
                        description: The ranks that then failed for a broken connection, as in "ranks 0, 2-7". Their tracebacks
                          are in `logs/`.
                  notBefore:
                    type: string
                    format: date-time
                    description: The end of the back-off.
                  nodeFaults:
                    type: object
                    description: Faults by cluster node. New pods prefer nodes with fewer than two.
                    additionalProperties:
                      type: integer
                  secondsBefore:
                    type: number
                    description: goodput.recoverySeconds before the recovery that is under way.
        x-kubernetes-validations:
        - rule: self.metadata.name.size() <= 63
          message: a job's name can have 63 characters at most, since it labels its pods
