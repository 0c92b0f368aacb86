"""A PyTorch program that answers as tenant.py does. On the fake driver no kernel runs, so only copies have results."""

import sys

import torch

held = []
torch.manual_seed(0)
sample = torch.randn(1 << 22)


def fill():
    """Returns how many tensors of 64 MiB it got before PyTorch's usual error. It then lets go of two."""
    try:
        while True:
            held.append(torch.empty(1 << 24, device="cuda"))
    except torch.OutOfMemoryError:
        count = len(held)
    del held[-2:]
    return count


def release():
    held.clear()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def keep_sample():
    global on_card, pinned, began, ended
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began.record()
    pinned = sample.pin_memory()
    on_card = pinned.to("cuda", non_blocking=True)
    ended.record()
    torch.cuda.synchronize()


def has_sample():
    return torch.equal(on_card.cpu(), sample) and torch.equal(pinned, sample)


def capture():
    global graph
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda")
    with torch.cuda.graph(graph):
        counter.add_(1)
    graph.replay()


def train():
    """Returns a sum of the weights' bits."""
    global model, data, optimizer
    if "model" not in globals():
        model, data = torch.nn.Linear(2048, 2048).cuda(), torch.randn(256, 2048).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        model(data).pow(2).mean().backward()
        optimizer.step()
    return model.weight.cpu().view(torch.int32).sum().item()


for line in sys.stdin:
    print(repr(eval(line)), flush=True)
