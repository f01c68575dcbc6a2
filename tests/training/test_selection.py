import torch

from napari_srma.training.selection import CheckpointSelector


def test_each_rule_selects_its_best_checkpoint_and_later_wins_ties():
    scores = (
        {"accuracy": accuracy, "balanced_accuracy": accuracy, "pxap": pxap}
        for accuracy, pxap in [(0.9, 0.5), (0.9, 0.4), (0.5, 0.8), (0.8, 0.7)]
    )
    selector = CheckpointSelector(lambda: next(scores), interval_steps=1)
    network = torch.nn.Linear(1, 1)
    for step in range(1, 5):
        torch.nn.init.constant_(network.bias, step)
        selector.evaluate_checkpoint(network, step)
    for rule, step in {"b-cl": 2, "b-loc": 3, "both": 4}.items():
        assert selector.restore_best_weights(network, rule)["step"] == network.bias.item() == step
