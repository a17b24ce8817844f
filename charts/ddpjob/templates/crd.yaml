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
                description: A program to run once on every node, exactly as given, in place of a script or module. It gets
                  torchrun's PET_* variables, and MASTER_ADDR, MASTER_PORT, WORLD_SIZE and RANK. The last two count nodes,
                  not workers.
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
                      description: The variable's value. As in a container, $(NAME) stands for an earlier variable.
                      pattern: ^[^\x00]*$
                      maxLength: 32768
                    valueFrom:
                      type: object
                      description: 'Where the value comes from, as in a container: secretKeyRef, configMapKeyRef, fieldRef
                        or resourceFieldRef.'
                      x-kubernetes-preserve-unknown-fields: true
              code:
                type: object
                description: Files to put into the workers' working directory, so that a change to the code needs no new image.
                required:
                - configMap
                properties:
                  configMap:
                    type: string
                    description: The ConfigMap that holds the files, in the job's namespace. The operator copies it when the
                      job starts, so later edits do not reach the job.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    maxLength: 253
                  archive:
                    type: object
                    description: Set by `ddpjob submit`, which ships a whole folder as a .tar.gz that is split over ConfigMaps.
                      The operator does not copy those.
                    required:
                    - parts
                    - sha256
                    properties:
                      parts:
                        type: integer
                        description: How many ConfigMaps the archive is split over. Part 0 is in configMap, and part n in
                          <configMap>-<n>. Each is under the key part-<n, in two digits>.
                        minimum: 1
                        maximum: 64
                      sha256:
                        type: string
                        description: The checksum of the whole archive. Each pod checks it, so that a replaced pod runs the
                          same code as its peers.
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
                description: How many pods train together. In these fields a node is one such pod, and the machine that it
                  runs on is a cluster node. kubectl scale changes this number.
                default: 1
                minimum: 1
                maximum: 1024
              minNodes:
                type: integer
                description: 'The fewest nodes with which the job keeps training while others are missing. Default: nodes.'
                minimum: 1
                maximum: 1024
              spares:
                type: integer
                description: How many extra pods wait, with torch imported, to take a lost node's place at once. Each holds
                  a node's resources, and counts in quotas and gangs.
                default: 0
                minimum: 0
                maximum: 64
              preflight:
                type: boolean
                description: 'Run node checks: test each new pod before it trains, and test a pod again after a fault that
                  its machine may have caused. A pod that is broken, computes wrongly or is far slower than its peers is replaced.
                  This needs a PyTorch script or module. Default: true if there are spares.'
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
                description: 'How many workers, which are the training processes, each pod runs. Default: gpusPerNode, or
                  1 without GPUs. Always 1 with tensorflow.'
                minimum: 1
                maximum: 256
              resources:
                type: object
                description: Requests and limits of the trainer container, as in a container. GPUs go under gpusPerNode.
                default: {}
                x-kubernetes-preserve-unknown-fields: true
              warmStart:
                type: boolean
                description: 'Start workers faster, by forking them from a process that has already imported torch and run
                  the script''s leading imports. Set it to false for a script that must set something before torch is imported:
                  every start then uses new interpreters. TensorFlow is imported anew either way.'
                default: true
              protect:
                type: string
                description: What ddpjob sets up by itself in a script or module. With auto, it seeds each worker, watches
                  its optimizer steps, and makes Hugging Face's Trainer and Lightning resume exactly. With "off" (in quotes,
                  or YAML reads it as false) it does none of that. A script's own calls to ddpjob work either way.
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
                    description: The PersistentVolumeClaim for the job's output folder, which holds its checkpoints, logs
                      and results. All the job's pods must be able to mount it. With neither a claim nor a uri, checkpoints
                      are lost with their pod.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    maxLength: 253
                  uri:
                    type: string
                    description: 'The job''s output folder in a bucket, in place of a claim: s3://bucket/folder, gs://bucket/folder
                      or az://container/folder. If the folder holds checkpoints, the job resumes from them.'
                    pattern: ^[^\x00]*$
                    minLength: 1
                    maxLength: 1024
                  secretName:
                    type: string
                    description: A Secret with the bucket's keys, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL. Its entries
                      become environment variables of the pods. Without one, the pods reach the bucket with their own identity.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    maxLength: 253
                  path:
                    type: string
                    description: 'The job''s output folder, relative to the volume or to uri. If the folder holds checkpoints,
                      the job resumes from them. Default on a volume: <name>-<start of uid>.'
                    pattern: ^[^\x00]*$
                    minLength: 1
                    maxLength: 1024
                  initFrom:
                    type: string
                    description: 'Weights to start from: a checkpoint''s folder or an exported file, on the volume or as a
                      URI. The job loads them only if it has nothing to resume from.'
                    pattern: ^[^\x00]*$
                    minLength: 1
                    maxLength: 1024
                  fromStep:
                    type: integer
                    description: 'Resume from the checkpoint of this step in place of the newest. Later checkpoints are set
                      aside: they stay in storage, but no job resumes from them. `ddpjob retry --from-step` sets this field.'
                    minimum: 1
                    maximum: 2147483647
                  everySeconds:
                    type: integer
                    description: How often the job writes a checkpoint, in seconds. With 0, time triggers none.
                    default: 300
                    minimum: 0
                    maximum: 2147483647
                  everySteps:
                    type: integer
                    description: Also write a checkpoint every this many steps. With 0, the count of steps triggers none.
                    default: 0
                    minimum: 0
                    maximum: 2147483647
                  keep:
                    type: integer
                    description: How many checkpoints stay on the volume or in the bucket. The oldest go first. Those that
                      the script saves under a name, such as best, do not count.
                    default: 3
                    minimum: 1
                    maximum: 2147483647
                  saveTimeoutSeconds:
                    type: integer
                    description: How long the workers get to finish their step and save at a planned stop, such as a suspension,
                      a resize or an eviction. The pod's grace period is 30 s longer, which leaves time to write the checkpoint.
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
                    description: 'If set, only the restarts within this many seconds before a crash count toward maxRestarts,
                      which may then be 100 at most. Default: all of the job''s restarts count.'
                    minimum: 1
                    maximum: 2147483647
                  onRepeatedError:
                    type: string
                    description: What happens when an exception comes for the third time at the same step with the same traceback.
                      With fail, the job fails. With restart, it counts as any other crash. With auto, the job fails if maxRestarts
                      is 5, and otherwise restarts. If this field is unset, the job fails unless maxRestarts is set. On a
                      cluster, the API server fills in maxRestarts as soon as any field of failurePolicy is given, so set
                      this one too in that case.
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
                    description: How long a job may go without progress on any worker, counted from its first step on. After
                      that, a job whose state ddpjob saves (Trainer, Lightning, ddpjob.protect or ddpjob.init) is restarted.
                      For other scripts, see restartOnStall. 0 turns the limit off.
                    default: 600
                    minimum: 0
                    maximum: 2147483647
                  restartOnStall:
                    type: boolean
                    description: 'Also restart the job on a stall: when all its ranks are stuck inside a step, or when a script
                      whose steps ddpjob only watches makes none for hangTimeoutSeconds. A long step or evaluation can look
                      the same, so by default ddpjob only posts an event and stores the ranks'' stacks.'
                    default: false
                  startTimeoutSeconds:
                    type: integer
                    description: How long the job may wait for enough pods, at its start or after a fault. After that it fails
                      and frees its pods. Time in a queue does not count. 0 turns the limit off.
                    default: 900
                    minimum: 0
                    maximum: 2147483647
                  storageTimeoutSeconds:
                    type: integer
                    description: How long the job waits for a volume that does not answer, before it fails. It also limits
                      how long a planned stop keeps the pods while the volume refuses their checkpoint, and how long a job
                      that is failing anyway waits for its bucket. 0 turns the limit off.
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
                    description: The Kueue LocalQueue in which the job waits. Kueue admits all the job's pods together, so
                      minNodes cannot be below nodes.
                    default: ''
                    pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$
                    maxLength: 63
                  gang:
                    type: string
                    description: 'The gang scheduler to use: volcano or coscheduling. It places minNodes pods and the spares
                      all together, or none of them.'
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
                description: How long the job may be active. After that it saves and fails. Time in a queue or suspended does
                  not count. 0 turns the limit off.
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
                description: A pod template's metadata and spec, which the operator merges into every pod. Lists such as containers,
                  volumes and env are merged by name. The container named trainer is the one that runs the job.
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
                description: Why the job is in that phase, in a sentence.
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
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                    reason:
                      type: string
                      description: Why the condition has that status, in one word.
                    message:
                      type: string
                      description: Why the condition has that status, in a sentence.
                    lastTransitionTime:
                      type: string
                      format: date-time
                      description: When `status` last changed.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              observedGeneration:
                type: integer
                description: The metadata.generation of the spec that this status reflects.
              attempt:
                type: integer
                description: The number of the current or last attempt, from 1. An attempt is one start of all the workers,
                  and lasts until they finish or are stopped.
              restarts:
                type: integer
                description: How many restarts have counted toward maxRestarts. This includes those that are now older than
                  restartWindowSeconds.
              nodes:
                type: integer
                description: How many nodes take part in the current attempt.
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
                      description: The spare pod's name.
                    node:
                      type: string
                      description: The cluster node of that pod.
                    ready:
                      type: boolean
                      description: Whether the spare could take a node's place at once.
                    message:
                      type: string
                      description: Why the spare is not ready.
              failedChecks:
                type: array
                description: The last 8 pods that have failed a node check (see spec.preflight), oldest first.
                items:
                  type: object
                  required:
                  - pod
                  - message
                  - time
                  properties:
                    pod:
                      type: string
                      description: The pod that failed the check.
                    node:
                      type: string
                      description: The cluster node of that pod.
                    message:
                      type: string
                      description: What the check has found.
                    time:
                      type: string
                      format: date-time
                      description: When the pod failed the check.
              outputPath:
                type: string
                description: 'The job''s output folder, which holds its checkpoints, logs and results: a path relative to
                  the volume, a bucket''s URI, or for a local run a path on that machine.'
              startTime:
                type: string
                format: date-time
                description: When the operator started the first attempt.
              completionTime:
                type: string
                format: date-time
                description: When the job succeeded or failed.
              protection:
                type: string
                description: 'What a fault does to the job''s result. Exact: a fault does not change it. Watched: ddpjob sees
                  the job''s steps and stalls, but a fault may change the result. None: ddpjob sees no steps, and only restarts
                  the job.'
                enum:
                - Exact
                - Watched
                - None
              protectionReason:
                type: string
                description: Why the job has that level of protection.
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
                    description: How many steps have finished. If the script trains several times in a row, the earlier runs'
                      steps are included.
                  epoch:
                    type: integer
                    description: Finished epochs.
                  metrics:
                    type: object
                    description: The last value of each metric that the script gave to run.report, from the lowest rank that
                      gave one. NaN and infinity are written as strings.
                    x-kubernetes-preserve-unknown-fields: true
                  totalSteps:
                    type: integer
                    description: The step at which the script's current loop will end, where that is known.
                  stepsPerSecond:
                    type: number
                    description: The pace of training over the last ten seconds, or over the last step if that took longer.
              lastCheckpoint:
                type: object
                description: The newest checkpoint that ddpjob has written. Unset for a script whose state ddpjob does not
                  save.
                required:
                - step
                - path
                properties:
                  step:
                    type: integer
                    description: The step whose state the checkpoint holds, counted as in `progress`.
                  path:
                    type: string
                    description: The checkpoint's folder, in the same form as outputPath.
              lastCheckpointTime:
                type: string
                format: date-time
                description: When the operator heard of that checkpoint.
              lastFailure:
                type: object
                description: The job's last fault. When one rank dies the others crash too, so this describes what failed
                  first.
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
                    description: The number of the attempt that the fault ended.
                  time:
                    type: string
                    format: date-time
                    description: When that attempt ended.
                  rank:
                    type: integer
                    description: The rank that failed first.
                  pod:
                    type: string
                    description: The pod in which the fault happened.
                  node:
                    type: string
                    description: The cluster node of that pod.
                  exitCode:
                    type: integer
                    description: The process's exit code. A signal counts as 128 plus its number.
                  cutOff:
                    type: string
                    description: The other ranks that failed afterwards because their connection broke, as in "ranks 0, 2-7".
                      Their tracebacks are under `logs/` in the output folder.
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
                      description: The attempt's number.
                    nodes:
                      type: integer
                      description: How many nodes took part.
                    startTime:
                      type: string
                      format: date-time
                      description: When the operator started the attempt.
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
                description: How often the workers were started again, by the reason why the attempt before had ended. It
                  includes restarts that do not count toward maxRestarts.
                additionalProperties:
                  type: integer
              goodput:
                type: object
                description: How the job's time splits into useful training and overhead. Time in a queue or suspended is
                  left out. Unset for a script whose state ddpjob does not save.
                properties:
                  ratio:
                    type: number
                    description: 'The share of the job''s time that was useful: usefulSeconds divided by wallSeconds.'
                  wallSeconds:
                    type: number
                    description: The time that the job has been active, up to rank 0's last report. It is the sum of the six
                      other times.
                  usefulSeconds:
                    type: number
                    description: Time in steps that were done for the first time, and in the script's own work between and
                      after them.
                  startupSeconds:
                    type: number
                    description: Time until the training loop began, at the first start and after a suspension, and for the
                      workers to exit.
                  dataSeconds:
                    type: number
                    description: Time that rank 0 waited for its training data loader.
                  snapshotSeconds:
                    type: number
                    description: Time that rank 0 spent copying the training state to memory, or waiting for a checkpoint
                      to be written.
                  recoverySeconds:
                    type: number
                    description: Time from the last progress before a fault or a resize, until the next attempt was in its
                      training loop.
                  repeatedSeconds:
                    type: number
                    description: Time in steps that an earlier attempt had already done.
              lastRecoverySeconds:
                type: number
                description: How long the recovery from the last fault or resize took, as counted in goodput.recoverySeconds.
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
                      description: The slow rank.
                    pod:
                      type: string
                      description: Its pod.
                    node:
                      type: string
                      description: The cluster node of that pod.
                    slowdown:
                      type: number
                      description: The time that the rank's own work takes in a step, divided by that of the median rank.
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
                      description: The rank that waits.
                    place:
                      type: string
                      description: The file and the line at which it waits, and the exception if one has opened the debugger.
              initialNodes:
                type: integer
                description: The value of spec.nodes at the first attempt. ddpjob.init computes its default global batch size
                  from it, so that a resize does not change that size.
              images:
                type: object
                description: The images that the job started with. A replaced pod runs the same ones.
                required:
                - trainer
                properties:
                  trainer:
                    type: string
                    description: The image of the trainer container. Once a pod has pulled it from a registry, it is pinned
                      by its digest.
                  agent:
                    type: string
                    description: The image from which an init container copies the agent, which is ddpjob's process in each
                      pod. Unset with the chart's trainer image, which already has the agent.
              pods:
                type: array
                description: 'The operator''s own record of the job''s pods: one for each node in rank order, and then the
                  spares.'
                items:
                  type: object
                  required:
                  - name
                  - since
                  properties:
                    name:
                      type: string
                      description: The pod's name. It is stored before the pod is created, so that a restarted operator does
                        not create it twice.
                    since:
                      type: string
                      format: date-time
                      description: When the name was chosen.
                    seen:
                      type: boolean
                      description: Whether the operator has seen the pod exist. If so and the pod is missing, it was deleted.
                    readySince:
                      type: string
                      format: date-time
                      description: When its agent could first have started workers.
                    failedStarts:
                      type: integer
                      description: How many pods in a row in this place, before this one, ended before they trained.
                    spare:
                      type: boolean
                      description: Whether the pod is a spare, which waits to take a node's place.
                    index:
                      type: integer
                      description: 'The number in its name and its label, which it keeps when it changes places. Default:
                        its place in the list.'
                    dropped:
                      type: string
                      description: Why the pod is being deleted. It stays in the list until it has ended, since Kueue admits
                        no replacement before.
                    check:
                      type: object
                      description: The pod's node check. In a job with such checks, it is set once the pod is ready.
                      required:
                      - state
                      properties:
                        state:
                          type: string
                          description: Due, Passed, Failed or Skipped. A skipped pod trains without having passed, because
                            it cannot run a check, has trained already, or is slow and was kept.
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
                          description: How often the pod's matrix product has failed or was slow, since it last passed a check.
                        linkFindings:
                          type: integer
                          description: How often the pod's all-reduce has failed or was slow, since it last passed a check.
                        partners:
                          type: array
                          description: The other pods in its last all-reduce that failed or was slow.
                          items:
                            type: string
                    failedChecks:
                      type: integer
                      description: How many pods in a row have failed their check in its place.
              podsNamed:
                type: integer
                description: The operator's own count of the pod names that the job has used.
              podGroup:
                type: string
                description: The operator's own record of the Kueue pod group that the job's pods belong to.
              checkRounds:
                type: integer
                description: The operator's own count of the rounds of node checks that have begun.
              checkGroups:
                type: array
                description: The operator's own record of which pods are checked together in the current round of node checks.
                items:
                  type: object
                  required:
                  - pods
                  - address
                  - port
                  properties:
                    pods:
                      type: array
                      description: The pods that run one all-reduce together.
                      items:
                        type: string
                    address:
                      type: string
                      description: The first pod's IP address.
                    port:
                      type: integer
                      description: The port on the first pod at which the group meets.
              clock:
                type: object
                description: The operator's own record of the times that count toward the job's time limits.
                properties:
                  firstActive:
                    type: string
                    format: date-time
                    description: When the job's time began to count, which is before its pods started.
                  activeSeconds:
                    type: number
                    description: The time that had counted toward activeDeadlineSeconds before activeSince.
                  activeSince:
                    type: string
                    format: date-time
                    description: When the job last became active. Unset while it is queued, suspended or finished.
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
                description: The operator's own record of the attempt that is under way.
                required:
                - members
                - masterPort
                - startTime
                properties:
                  members:
                    type: array
                    description: The pods that take part in the attempt, in rank order.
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
                          description: 'Set when both the operator and another pod have lost contact with this one: it has
                            closed its connections, or leaves them unanswered.'
                          enum:
                          - closed
                          - unanswered
                        finished:
                          type: boolean
                          description: Whether all the pod's workers have succeeded.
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
                              description: The number of the attempt that the fault ended.
                            time:
                              type: string
                              format: date-time
                              description: When that attempt ended.
                            rank:
                              type: integer
                              description: The rank that failed first.
                            pod:
                              type: string
                              description: The pod in which the fault happened.
                            node:
                              type: string
                              description: The cluster node of that pod.
                            exitCode:
                              type: integer
                              description: The process's exit code. A signal counts as 128 plus its number.
                            cutOff:
                              type: string
                              description: The other ranks that failed afterwards because their connection broke, as in "ranks
                                0, 2-7". Their tracebacks are under `logs/` in the output folder.
                        gone:
                          type: boolean
                          description: Whether the operator has stopped waiting for anything more from this pod.
                  masterPort:
                    type: integer
                    description: The port on the first member at which the workers meet.
                  startTime:
                    type: string
                    format: date-time
                    description: When it was opened.
                  ending:
                    type: object
                    description: Set once the operator has begun to end the attempt.
                    required:
                    - step
                    - since
                    properties:
                      step:
                        type: string
                        description: 'How far the ending is. stop: the workers save for a planned stop. blame: the operator
                          waits to hear a fault''s cause. dump: the agents take stacks. kill: the agents kill the workers.'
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
                        description: When the operator last found the kill unfinished.
                  goodputBefore:
                    type: object
                    description: The job's goodput when the attempt started. Rank 0's report of this attempt is added to it.
                    properties:
                      ratio:
                        type: number
                        description: 'The share of the job''s time that was useful: usefulSeconds divided by wallSeconds.'
                      wallSeconds:
                        type: number
                        description: The time that the job has been active, up to rank 0's last report. It is the sum of the
                          six other times.
                      usefulSeconds:
                        type: number
                        description: Time in steps that were done for the first time, and in the script's own work between
                          and after them.
                      startupSeconds:
                        type: number
                        description: Time until the training loop began, at the first start and after a suspension, and for
                          the workers to exit.
                      dataSeconds:
                        type: number
                        description: Time that rank 0 waited for its training data loader.
                      snapshotSeconds:
                        type: number
                        description: Time that rank 0 spent copying the training state to memory, or waiting for a checkpoint
                          to be written.
                      recoverySeconds:
                        type: number
                        description: Time from the last progress before a fault or a resize, until the next attempt was in
                          its training loop.
                      repeatedSeconds:
                        type: number
                        description: Time in steps that an earlier attempt had already done.
                  recovers:
                    type: boolean
                    description: Whether the attempt's start counts as recovery time in the goodput, and not as start-up.
              recovery:
                type: object
                description: The operator's own record of past faults, from which it decides on back-off and on giving up.
                properties:
                  furthestStep:
                    type: integer
                    description: The furthest step that an ended attempt reached.
                  onlyWatched:
                    type: boolean
                    description: Whether ddpjob only counts the script's optimizer steps, and saves none of its state. The
                      steps in `progress` then say nothing about where an attempt resumes.
                  setbacks:
                    type: integer
                    description: How many faults have come since the job last reached a new step. The back-off grows with
                      this number.
                  crashes:
                    type: integer
                    description: Crashes in a row without a new step.
                  restartTimes:
                    type: array
                    description: The times of the last 100 restarts that count toward maxRestarts, for restartWindowSeconds.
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
                        description: The number of the attempt that the fault ended.
                      time:
                        type: string
                        format: date-time
                        description: When that attempt ended.
                      rank:
                        type: integer
                        description: The rank that failed first.
                      pod:
                        type: string
                        description: The pod in which the fault happened.
                      node:
                        type: string
                        description: The cluster node of that pod.
                      exitCode:
                        type: integer
                        description: The process's exit code. A signal counts as 128 plus its number.
                      cutOff:
                        type: string
                        description: The other ranks that failed afterwards because their connection broke, as in "ranks 0,
                          2-7". Their tracebacks are under `logs/` in the output folder.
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
                        description: A hash of the exception's stack frames and of its class.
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
                        description: The number of the attempt that the fault ended.
                      time:
                        type: string
                        format: date-time
                        description: When that attempt ended.
                      rank:
                        type: integer
                        description: The rank that failed first.
                      pod:
                        type: string
                        description: The pod in which the fault happened.
                      node:
                        type: string
                        description: The cluster node of that pod.
                      exitCode:
                        type: integer
                        description: The process's exit code. A signal counts as 128 plus its number.
                      cutOff:
                        type: string
                        description: The other ranks that failed afterwards because their connection broke, as in "ranks 0,
                          2-7". Their tracebacks are under `logs/` in the output folder.
                  notBefore:
                    type: string
                    format: date-time
                    description: When the back-off ends, and the next attempt may start.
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
