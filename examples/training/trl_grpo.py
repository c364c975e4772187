"""TRL's GRPOTrainer on the CPU, with its rollouts played by the pool. Prints a CSV line a step.

pip install '.[local,trl]'
python examples/training/trl_grpo.py
"""

import argparse
import tempfile

from datasets import Dataset
from recall import MODEL, Recall, load_policy
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import rollpool as rp
from rollpool.trainers import dataset
from rollpool.trainers.trl import reward, rollout_func


class PrintReward(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print("step,reward,grad_norm")

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            print(f"{state.global_step},{logs['reward']:.3f},{logs['grad_norm']:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--groups", type=int, default=4)
    args = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as output_dir,
        rp.LocalModel(MODEL) as server,
        rp.Pool(workers=1) as pool,
    ):
        config = GRPOConfig(
            output_dir,
            max_steps=args.steps,
            per_device_train_batch_size=4 * args.groups,
            num_generations=4,
            max_completion_length=3,  # For each reply.
            learning_rate=1e-4,
            lr_scheduler_type="constant",
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            disable_tqdm=True,
            report_to="none",
            save_strategy="no",
        )
        agent = rp.Agent(model=MODEL, base_url=server.url)
        trainer = GRPOTrainer(
            model=load_policy(),
            args=config,
            train_dataset=Dataset.from_list(dataset(Recall())),
            rollout_func=rollout_func(pool, Recall(), agent, server=server),
            reward_funcs=reward,
            callbacks=[PrintReward()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
