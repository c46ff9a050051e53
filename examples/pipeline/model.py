"""A toy diffusion model in three stages. The arithmetic is real, small, and needs no GPU."""

import hashlib
import math
import time

SIZE = 64


def encoder(prompt: str) -> list[float]:
    """Text to a noisy latent."""
    return [byte / 255 for byte in hashlib.shake_256(prompt.encode()).digest(SIZE)]


def transformer(latent: list[float], steps: int = 200) -> list[float]:
    """Denoise it, by many steps of diffusion around a ring."""
    for _ in range(steps):
        ring = zip(latent[-1:] + latent[:-1], latent, latent[1:] + latent[:1], strict=True)
        latent = [here + 0.02 * math.tanh(left + right - 2 * here) for left, here, right in ring]
    # Where a real model would wait for its GPU. Long enough that requests queue here, and not in
    # the other stages, even on a busy machine.
    time.sleep(0.6)
    return latent


def decoder(latent: list[float]) -> str:
    """The latent to a picture, one line high."""
    low, high = min(latent), max(latent)
    return "".join(" .:-=+*#%@"[round(9 * (value - low) / (high - low))] for value in latent)


STAGES = {"encoder": encoder, "transformer": transformer, "decoder": decoder}
