"""kpconv and its peers in turn, on the same inputs and threads. See docs/performance.md."""

import argparse
import importlib
import json

import torch
from harness import describe_machine

GROUPS = {
    "geometry": "Geometry",
    "layer": "One KPConv layer",
    "depthwise": "The depthwise layers",
    "network": "The network of 2019",
    "memory": "The memory of a step",
    "loading": "Building batches",
    "command": "What a user waits for",
    "survey": "Large surveys",
    "scale": "Peak memory of a command",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()

    machine, results, missing = describe_machine(arguments.device), [], []
    if not arguments.json:
        print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    for group in arguments.only:
        try:
            cases = importlib.import_module(f"{group}_cases")
        except (ImportError, OSError) as error:
            missing.append(f"{group} ({error})")
            continue
        if not arguments.json:
            print(f"\n### {GROUPS[group]}\n\n| Work | kpconv | Beside it |\n|---|---|---|")
        for result in cases.run(arguments.device):
            results.append(result.as_dict())
            if not arguments.json:
                print(result.as_row(), flush=True)
    if arguments.json:
        print(json.dumps({**machine, "benchmarks": results}))
    if missing:
        raise SystemExit(
            f"Not run, as a peer would not load: {'; '.join(missing)}. Install the bench extra, "
            "and for Open3D the system's libusb-1.0-0, libgl1 and libegl1."
        )


if __name__ == "__main__":
    main()
