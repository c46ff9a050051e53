# One machine whose four GPUs serve one-GPU tasks now and a four-GPU job next, shared with colleagues.
cluster_name: sizes
max_workers: 4
idle_timeout_minutes: 5
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  share: 2  # Twice the GPUs of a colleague who has the default, when both want more than there are.
  hosts:
    localhost:
      slots:
        - {gpus: 0-3, types: worker}
        - {gpus: 0-3, gpus_per_slot: any, types: worker-wide}
