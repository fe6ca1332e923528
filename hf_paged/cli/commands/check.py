"""Check this installation's kernels, with no download.

Compares every kernel and a tiny generation with plain torch, and times attention. It uses the GPU if torch sees one,
and exits with 1 if a check fails. Speed is reported, and is never a failure.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no flags. CUDA_VISIBLE_DEVICES chooses the device."""


def run(arguments: argparse.Namespace) -> int:
    from hf_paged.cli.machine import default_device, describe_device, versions
    from hf_paged.diagnostics.report import Report

    device = default_device()
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    print(f"{device}: {describe_device(device)}")
    report = Report(device)
    report.run()
    print(f"\n{report.num_failures} FAILED" if report.num_failures else "\nAll checks passed")
    return int(report.num_failures > 0)
