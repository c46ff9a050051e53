"""`python -m ray_slots.diffusion`"""

from ray_slots.diffusion import server, weights

server.serve(weights.STEP)
