"""A linear classifier cannot learn XOR. With a rule that defines XOR, it only has to classify the two bits."""

import torch

from neurodl.nn import AnyOf, Module

RULES = """
type on(i32)
rel odd() = (on(0) and not on(1)) or (on(1) and not on(0))
"""


def generate_batch(batch_size):
    """Return four noisy readings of each of two bits, and whether the bits differ."""
    bits = torch.randint(2, (batch_size, 2))
    readings = (2 * bits[..., None] - 1) * torch.tensor([1, -0.5, 0.8, 0]) + 0.5 * torch.randn(batch_size, 2, 4)
    return readings, bits[:, 0] != bits[:, 1]


def main():
    torch.manual_seed(0)
    classifier = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Sigmoid(), torch.nn.Flatten())
    xor = Module(RULES, inputs={"on": AnyOf(range(2))}, outputs={"odd": ()})
    optimizer = torch.optim.Adam(classifier.parameters(), lr=0.05)
    held_out, labels = generate_batch(2000)
    for step in range(1, 201):
        readings, odd = generate_batch(64)
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy(xor(on=classifier(readings)), odd.float())
        loss.backward()
        optimizer.step()
        if step % 40 == 0:
            accuracy = ((xor(on=classifier(held_out)) > 0.5) == labels).float().mean().item()
            print(f"step {step}: loss {loss.item():.3f}, held-out pairs {accuracy:.1%}", flush=True)
    return accuracy


if __name__ == "__main__":
    main()
