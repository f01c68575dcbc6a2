"""The bundled sample: 7 mm² of a colon adenocarcinoma. LICENSE.txt has its origin and licence."""

from pathlib import Path

SAMPLE_PATH = Path(__file__).with_name("Colorectal sample (Pathology Atlas).tiff")
