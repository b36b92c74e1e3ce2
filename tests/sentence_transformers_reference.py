"""Prints the results of sentence-transformers, for the request on stdin. It needs PyTorch."""

import json
import sys

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer


def main():
    # More threads only spin on a busy machine.
    torch.set_num_threads(1)
    request = json.load(sys.stdin)
    if "pairs" in request:
        model = CrossEncoder(request["model"], device="cpu", activation_fn=torch.nn.Identity())
        results = model.predict(request["pairs"], batch_size=1)
    else:
        model = SentenceTransformer(request["model"], device="cpu")
        results = model.encode(request["texts"], batch_size=1)
    json.dump(results.tolist(), sys.stdout)


if __name__ == "__main__":
    main()
