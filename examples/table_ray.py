"""Label a table with Ray Data, on the cluster that RAY_ADDRESS names or else here.

It needs `pip install '.[ray]'`, in a clone of this repository.
"""

import sys
from pathlib import Path

import ray

from hf_paged import BatchGenerator

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
settings = {"template": "Is this review positive or negative? {review}", "choices": ["positive", "negative"]}

reviews = ray.data.read_csv(str(Path(__file__).with_name("reviews.csv")))
labelled = reviews.map_batches(
    BatchGenerator,
    fn_constructor_args=[name],
    fn_constructor_kwargs=settings,
    batch_size=1024,
    compute=ray.data.ActorPoolStrategy(min_size=1, max_size=2),
    num_cpus=1,  # For each worker. With GPUs, give num_gpus=1.
)
for row in labelled.iter_rows():
    print(f"{row['product']}: {row['generated_text']}")
