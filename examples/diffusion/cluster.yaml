# A diffusers pipeline as three stages, each preloaded. From the repository's root:
#   pip install torch transformers diffusers sentencepiece fastapi uvicorn
#   ray up -y examples/diffusion/cluster.yaml
#   ray-slots status examples/diffusion/cluster.yaml --watch   # until the preloads are ready
#   python examples/diffusion/draw.py "a lighthouse at dawn" out.png
#   ray down -y examples/diffusion/cluster.yaml
cluster_name: diffusion
max_workers: 3
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
file_mounts:
  ~/ray-slots-diffusion: examples/diffusion

provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  check_gpus: false    # Remove this if the machine has three NVIDIA GPUs.
  env:
    # Any PixArt-Alpha or PixArt-Sigma model, or a folder. This one needs about 22 GB of memory.
    DIFFUSION_MODEL: PixArt-alpha/PixArt-Sigma-XL-2-1024-MS
  preload_memory: 24GiB
  start_timeout_s: 600
  preload:
    encoder: [encoder]
    transformer: [transformer]
    decoder: [decoder]
  stages:
    encoder:
      command: uvicorn encoder:app --port $RAY_SLOTS_PORT
      workdir: ~/ray-slots-diffusion
      route: /encode
      scale: {min: 0}
    transformer:
      command: uvicorn transformer:app --port $RAY_SLOTS_PORT
      workdir: ~/ray-slots-diffusion
      route: /denoise
      scale: {min: 0}
    decoder:
      command: uvicorn decoder:app --port $RAY_SLOTS_PORT
      workdir: ~/ray-slots-diffusion
      route: /decode
      scale: {min: 0}
  hosts:
    localhost:
      slots:
        - {gpus: 0, types: encoder}
        - {gpus: 1, types: transformer}
        - {gpus: 2, types: decoder}
