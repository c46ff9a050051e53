"""A load that rises and then falls, with every answer checked."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from model import decoder, encoder, transformer

PROMPTS = ("a red fox", "a calm sea", "a tall tree")
PATIENCE_S = 180


def rise_and_fall(generate, transformers, hold=lambda: None):
    """Press until there are two `transformers()`, call `hold`, then ease until there is one."""
    expected = {prompt: decoder(transformer(encoder(prompt))) for prompt in PROMPTS}
    answered, clients = [], 0

    def client(number):
        for prompt in itertools.cycle(PROMPTS):
            if number >= clients:
                return
            picture = generate(prompt)  # Nothing is retried: a failure ends the run.
            assert picture == expected[prompt]
            answered.append(picture)
            time.sleep(1.5 if clients == 1 else 0)

    def wait_for(wanted, running):
        deadline = time.monotonic() + PATIENCE_S
        while not wanted(count := transformers()):
            for each in running:
                assert not (each.done() and each.exception()), each.exception()
            assert time.monotonic() < deadline, f"still {count} transformers"
            time.sleep(0.5)
        print(f"clients: {clients}, transformers: {count}, answered: {len(answered)}", flush=True)

    with ThreadPoolExecutor(8) as pool:
        try:
            wait_for(lambda count: count >= 1, [])
            # Alone first: threads that race to a Serve handle's first call each get a router,
            # and the idle ones' reports then hide the load from Serve's autoscaler.
            assert generate(PROMPTS[0]) == expected[PROMPTS[0]]
            clients = 8
            running = [pool.submit(client, number) for number in range(clients)]
            wait_for(lambda count: count >= 2, running)
            hold()
            clients = 1
            wait_for(lambda count: count == 1, running)
        finally:
            clients = 0
    for each in running:
        each.result()
    print(f"{len(answered)} requests, none failed. The last picture: [{answered[-1]}]")
