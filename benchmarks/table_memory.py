"""Peak memory of `hf-paged generate` on a table and on one that is ten times as long. Linux only.

The model is a tiny random one, so that the rows' share of memory shows, and each answer has two tokens. To save time
the job resumes an output that already answers most rows. Every row is read, checked and compared with its answer, and
the last `--share` of them are tokenized, generated and written. That part too is ten times as long in the longer job.
"""

import argparse
import csv
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.cli.tiny_checkpoint import save_tiny_checkpoint

# The peak that a parent can ask for includes its own memory from before the exec, so the job reports its own.
_JOB = "import sys, hf_paged.cli; s = hf_paged.cli.main(); print(open('/proc/self/status').read()); sys.exit(s)"
_ANSWER = {"generated_text": "ab", "finish_reason": "length", "generated_tokens": 2, "prompt_tokens": 50}


def peak_bytes(model: str, folder: Path, num_rows: int, share: float) -> int:
    table, output = folder / f"{num_rows}.csv", folder / f"{num_rows}.answers.csv"
    with table.open("w", newline="") as rows, output.open("w", newline="") as answers:
        write_row, write_answer = csv.writer(rows).writerow, csv.writer(answers).writerow
        write_row(["id", "review"])
        write_answer(["id", "review", *_ANSWER])
        for number in range(num_rows):
            write_row(cells := [f"{number:07}", f"Order {number} came late, and broken."])
            if number < num_rows * (1 - share):
                write_answer([*cells, *_ANSWER.values()])
    flags = ["--model", model, "--template", "{id}: {review}", "--raw", "--max-new-tokens", "2", "--resume"]
    command = [sys.executable, "-c", _JOB, "generate", "--prompts", str(table), "--output", str(output), *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    peak = re.search(r"VmHWM:\s*(\d+) kB", done.stdout)
    with output.open(newline="") as answers:
        if done.returncode or not peak or sum(1 for _ in csv.DictReader(answers)) != num_rows:
            sys.exit(f"the job of {num_rows} rows failed:\n{done.stderr}")
    print(f"{num_rows:,} rows: peak {int(peak[1]) >> 10} MiB; {done.stderr.splitlines()[-1]}", flush=True)
    return int(peak[1]) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="of the shorter table (default: 100,000)")
    parser.add_argument("--share", type=float, default=0.1, help="of the rows that are generated (default: 0.1)")
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        model = save_tiny_checkpoint(Path(name, "model"))
        short, long = (peak_bytes(model, Path(name), times * arguments.rows, arguments.share) for times in (1, 10))
    print(f"ratio {long / short:.3f}")


if __name__ == "__main__":
    main()
