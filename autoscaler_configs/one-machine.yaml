# One machine with eight GPUs. Run `ray up` on the machine itself: no SSH is needed.

cluster_name: workstation
max_workers: 8
idle_timeout_minutes: 1

# Ray reads these three, and max_workers, before it loads a provider. Keep them, even empty.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  hosts:
    localhost:
      slots:
        - {gpus: 0, types: encoder}
        - {gpus: 1-6, types: transformer}        # Six slots: localhost/1 to localhost/6.
        - {gpus: 7, types: [decoder, encoder]}   # Serves either, one at a time.

# Optional. A partial entry is completed from the slots.
available_node_types:
  encoder: {min_workers: 1}                      # One encoder node stays up.
