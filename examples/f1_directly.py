"""Trains on F1 itself, and compares that with cross-entropy and a tuned threshold."""

import copy
import os

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from torch_dfo import ES

SEED_COUNT, STEP_COUNT = (1, 40) if os.environ.get("EXAMPLE_SMALL") == "1" else (10, 500)
pixels, digits = (torch.tensor(array) for array in load_digits(return_X_y=True))
images, is_eight = pixels.float() / 16, (digits == 8).float()


def compute_f1(scores, labels):
    predicted = (scores > 0).float()
    return 2 * (predicted * labels).sum(0) / (predicted.sum(0) + labels.sum())


def compare_methods(seed):
    torch.manual_seed(seed)
    train, test = torch.randperm(len(images)).chunk(2)
    x, y = images[train], is_eight[train, None]

    def compute_test_f1(model):
        return compute_f1(model(images[test]), is_eight[test, None]).item()

    def maximize_f1(model):
        optimizer = ES(model.parameters(), maximize=True)
        for _ in range(STEP_COUNT):
            optimizer.step(lambda: compute_f1(model(x), y))
        return compute_test_f1(model)

    model = nn.Linear(64, 1)
    results = {"ES on F1": maximize_f1(copy.deepcopy(model))}
    adam = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(STEP_COUNT):
        adam.zero_grad()
        F.binary_cross_entropy_with_logits(model(x), y).backward()
        adam.step()
    results["cross-entropy"] = compute_test_f1(model)
    with torch.no_grad():
        ordered = model(x).flatten().sort().values
        thresholds = (ordered[1:] + ordered[:-1]) / 2
        model.bias -= thresholds[compute_f1(model(x) - thresholds, y).argmax()]
    results["cross-entropy, tuned threshold"] = compute_test_f1(model)
    return results | {"the same, then ES on F1": maximize_f1(model)}


runs = [compare_methods(seed) for seed in range(SEED_COUNT)]
for method in runs[0]:
    scores = torch.tensor([run[method] for run in runs])
    print(f"{method:31} held-out F1 {scores.mean():.3f} ± {scores.std(correction=0):.3f}")
