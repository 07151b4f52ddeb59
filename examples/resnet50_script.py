"""Plain PyTorch that knows nothing of FreeRide. Run it in bubbles with

freeride submit -- python examples/resnet50_script.py --steps 1000
"""

import argparse

import torch
import torchvision

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=64)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torchvision.models.resnet50().to(device)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
images = torch.randn(options.batch, 3, 224, 224, device=device)
labels = torch.randint(1000, (options.batch,), device=device)

for step in range(1, options.steps + 1):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}", flush=True)
