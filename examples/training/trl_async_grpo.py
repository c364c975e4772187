"""TRL's AsyncGRPOTrainer, with its rollouts played by the pool.

It needs GPUs, and a vLLM server started as TRL's documentation says.
"""

from datasets import Dataset
from recall import MODEL, Recall
from trl import AsyncGRPOConfig, AsyncGRPOTrainer

import rollpool as rp
from rollpool.trainers import dataset
from rollpool.trainers.trl_async import RolloutLoop


class RecallLoop(RolloutLoop):
    pool = rp.AsyncPool(workers=1)
    taskset = Recall()


class Trainer(AsyncGRPOTrainer):
    loop_cls = RecallLoop


if __name__ == "__main__":
    config = AsyncGRPOConfig(
        "runs/recall", max_completion_length=3, score_centering=False, report_to="none"
    )
    Trainer(model=MODEL, args=config, train_dataset=Dataset.from_list(dataset(Recall()))).train()
