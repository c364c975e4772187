"""GRPO in plain PyTorch. Prints a CSV line for each step.

pip install '.[local]'
python examples/training/plain_loop.py
"""

import argparse
import os
import signal
import time

import torch
from recall import MODEL, Recall, load_policy

import rollpool as rp

CLIP = 0.2


def sampled_logprobs(model, token_ids, mask):
    """The logprobs of the tokens that `mask` marks. Padding is on the right, so it is not seen."""
    hidden = model.model(token_ids[:, :-1], use_cache=False).last_hidden_state
    logits = model.lm_head(hidden[mask[:, 1:]])
    return logits.log_softmax(-1).gather(1, token_ids[mask][:, None])[:, 0]


def train(model, optimizer, samples):
    """One clipped policy-gradient step. The ratio corrects for samples from older weights."""
    arrays = {name: torch.from_numpy(array) for name, array in samples.padded().items()}
    mask = arrays["loss_mask"].bool()
    advantages = arrays["advantages"][:, None].expand_as(mask)[mask]
    ratio = (sampled_logprobs(model, arrays["token_ids"], mask) - arrays["logprobs"][mask]).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)

    optimizer.zero_grad()
    (-gain.mean()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def kill_a_worker(pool):
    """The busiest one. Its rollouts go on elsewhere, from the replies that they had."""
    busiest = max(pool.status()["workers"], key=lambda worker: worker["in_flight"])
    os.kill(busiest["pid"], signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill a worker at this step")
    args = parser.parse_args()

    model = load_policy()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), lr=1e-4)

    with rp.LocalModel(MODEL) as server, rp.Pool(workers=2) as pool:
        agent = rp.Agent(model=MODEL, base_url=server.url, max_tokens=3)
        batches = pool.batches(
            Recall(),
            agent,
            groups=args.groups,
            group_size=4,
            max_staleness=1,
            epochs=None,
            shuffle=True,
        )
        print("step,reward,rollouts,retried,seconds")
        start = time.monotonic()
        for step, batch in zip(range(1, args.steps + 1), batches, strict=False):
            if step == args.kill_at:
                kill_a_worker(pool)

            train(model, optimizer, batch.samples())  # Meanwhile the pool plays the next batch.
            with pool.updating(version=step):
                server.load_weights(trained, version=step)

            traces = batch.traces
            reward = sum(trace.reward for trace in traces) / len(traces)
            retried = sum(trace.attempts > 1 for trace in traces)
            seconds = time.monotonic() - start
            print(f"{step},{reward:.3f},{len(traces)},{retried},{seconds:.0f}", flush=True)


if __name__ == "__main__":
    main()
