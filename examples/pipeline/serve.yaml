# The pipeline on Ray Serve, on logical slots. From the root of the repository:
#
#   ray up -y examples/pipeline/serve.yaml
#   ray exec examples/pipeline/serve.yaml "python ~/ray-slots-pipeline/with_serve.py"
#   ray down -y examples/pipeline/serve.yaml

cluster_name: serve
max_workers: 5
idle_timeout_minutes: 0.1
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
file_mounts: {~/ray-slots-pipeline: examples/pipeline}

provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  check_gpus: false
  reuse_cooldown_s: 1
  hosts:
    localhost:
      slots:
        - {gpus: 0, types: encoder}
        - {gpus: 1-3, types: transformer}
        - {gpus: 4, types: decoder}
