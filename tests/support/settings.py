"""Settings that keep training runs short."""

TINY_SRMA_OPTIONS = {
    "pretrained": "",
    "blocks": (1, 1, 1),
    "tile_px": 32,
    "batch": 12,
    "queue": 48,
    "steps": 8,
    "runs": 2,
    "linear_epochs": 30,
    "linear_views": 2,
    "minutes": None,
    "target_tiles": 20,
}
