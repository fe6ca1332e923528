"""Label a table with `datasets.map`. It needs `pip install datasets`."""

import sys
from pathlib import Path

from datasets import Dataset

from hf_paged import BatchGenerator

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
label = BatchGenerator(name, template="Is this review positive or negative? {review}", choices=["positive", "negative"])

reviews = Dataset.from_csv(str(Path(__file__).with_name("reviews.csv")))
for row in reviews.map(label, batched=True):
    print(f"{row['product']}: {row['generated_text']}")
