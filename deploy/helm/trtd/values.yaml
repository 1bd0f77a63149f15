# docs/kubernetes.md has an example.

image:
  repository: trtd  # Build it from deploy/Containerfile, and push it to your own registry.
  tag: ""  # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# trtd's configuration, as TOML. The chart sets the three folders and [metrics].
config: ""

# Names of Secrets that you create. Their keys become variables, such as HF_TOKEN.
envFromSecrets: []
# Names of Secrets to mount, each at /etc/trtd-secrets/NAME.
secretFiles: []
env: []

# Holds engines/ and state/ on each node.
hostPath: /var/lib/trtd
# An init container, as root, gives those two folders to `user`. Turn it off if your nodes do that.
prepareHostPath: true
user: 10001

# Any volume, such as {persistentVolumeClaim: {claimName: models}}. Without one, use [[sources]].
modelsVolume: {}

gpu:
  # The daemon requests no nvidia.com/gpu. NVIDIA's runtime shows it these GPUs instead.
  visibleDevices: all
  runtimeClassName: nvidia  # With "", the pod asks NVIDIA's NRI plugin for them, by an annotation.

metrics:
  port: 9464
  page: false

# A pod is ready once these models can be loaded; with none, once all can that have not failed from the start.
readyModels: []

resources:
  requests:
    cpu: 100m
    memory: 512Mi
# Used if nodeSelector is empty.
gpuNodeLabel: nvidia.com/gpu.present
nodeSelector: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
priorityClassName: ""
podAnnotations: {}
serviceAccountName: ""  # For a cloud identity. trtd does not use the Kubernetes API.

builders:
  enabled: false
  replicas: 1
  config: ""  # The daemon's, unless it is set. It needs [remote] and [pool].
  envFromSecrets: []  # These two add to the daemon's.
  secretFiles: []
  gpus: 1  # Whole GPUs for each. TensorRT-RTX needs none.
  resources:
    requests:
      cpu: "1"
      memory: 4Gi
  nodeSelector: {}
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule

# A Deployment to copy from. It waits for a model's engine, and prints its path.
exampleConsumer:
  enabled: false
  model: ""
  timeout: 30m
