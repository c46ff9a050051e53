# The toy model as a pipeline of three stages, on logical slots. From the root of the repository:
#
#   ray up -y examples/pipeline/stages.yaml
#   curl -d '"a red fox"' localhost:8000/draw
#   ray down -y examples/pipeline/stages.yaml

cluster_name: stages
max_workers: 5
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
file_mounts: {~/ray-slots-pipeline: examples/pipeline}

provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  check_gpus: false
  hosts:
    localhost:
      slots: [{gpus: 0-4, types: [encoder, transformer, decoder]}]
  pipelines:
    draw: {route: /draw, steps: [encoder, transformer, decoder]}
  stages:
    encoder: &service
      command: python service.py
      workdir: ~/ray-slots-pipeline
    transformer: *service
    decoder: *service
