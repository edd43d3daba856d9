"""Writes real detections and their ground truth to the current directory, as files for `ioukit correlate --pairs`."""

from pathlib import Path

import harness
import numpy as np
import real_data


def main(data_directory: Path) -> None:
    for dataset_name, (pairs, fmt) in real_data.read_available_pairs(data_directory, real_data.PAIR_DATASETS).items():
        np.savetxt(f"{dataset_name}-pairs.csv", pairs.flatten(1), "%.10g", ",")
        print(f"ioukit correlate --pairs {dataset_name}-pairs.csv --fmt {fmt}")


if __name__ == "__main__":
    harness.run_script(main, __doc__)
