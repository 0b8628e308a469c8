# A Ray cluster on AWS that serves from its head, and adds a GPU worker for each replica: `ray up deploy/ray-cluster.yaml`.
# Set the two lines marked CHANGE. docs/deploy-files.md has the rest.
cluster_name: shardline
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # a stopped node's disk would still be billed
auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/shardline:cuda # CHANGE: deploy/Dockerfile's image, where the nodes can pull it
  container_name: shardline
  run_options: ["--ulimit nofile=65536:65536", "--no-healthcheck"] # the launcher sizes /dev/shm itself
  head_run_options: ["--volume shardline-state:/home/shardline/state"] # stored responses
  worker_run_options: ["--gpus all"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0, shardline_router: 2} # so that it holds both routers and the controller, and no rank
    node_config: &machine
      InstanceType: m6i.xlarge
      ImageId: ami-00000000000000000 # CHANGE: an Ubuntu image with Docker and NVIDIA's driver and container toolkit
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g5.2xlarge # one A10G. For --tp 4 take g5.12xlarge, with CPU: 48 and GPU: 4

file_mounts:
  ~/shardline.env: ~/.config/shardline/keys.env

# The image has everything. Left out, these would default to installing other versions.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
  - >-
    set -a && . ~/shardline.env &&
    shardline serve HuggingFaceTB/SmolLM2-1.7B-Instruct --device cuda --replicas 1:4 --host 0.0.0.0 --routers 2
    --ray-address auto --detach --replace --wait-for-nodes 1800
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
