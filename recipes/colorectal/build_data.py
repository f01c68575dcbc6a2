"""Build the data of the `colorectal` recipe from its public sources."""

import argparse
from pathlib import Path

from recipes.colorectal.build_patches import (
    extract_ebhi_adenomas,
    extract_nct,
    extract_pcam_metastases,
    extract_polito,
)
from recipes.colorectal.build_slides import build_slides
from scripts.prepare_colorectal import prepare_patches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds the archives of the patch sets")
    parser.add_argument("clones_directory", type=Path, help="missing repositories are cloned here")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    prepare_patches(arguments.data_directory, arguments.output_directory, hold_out=True)
    extract_pcam_metastases(arguments.data_directory, arguments.output_directory)
    for build in (extract_nct, extract_ebhi_adenomas, extract_polito, build_slides):
        build(arguments.clones_directory, arguments.output_directory)


if __name__ == "__main__":
    main()
