"""Learn which roads of a grid are passable, supervised only by whether the opposite corner is reachable."""

import torch

from neurodl.nn import AnyOf, Module

SIDE = 4
ROADS = [(cell, cell + 1) for cell in range(SIDE * SIDE) if (cell + 1) % SIDE]
ROADS += [(cell, cell + SIDE) for cell in range(SIDE * (SIDE - 1))]
RULES = f"""
type passable(i32, i32)
rel reached(0)
rel reached(y) = reached(x) and (passable(x, y) or passable(y, x))
rel arrives() = reached({SIDE * SIDE - 1})
"""


def generate_batch(batch_size):
    """Return each road's features (rain, slope, traffic), and whether it is passable, which the network never sees."""
    conditions = torch.randn(batch_size, len(ROADS), 3)
    rain, slope, _ = conditions.unbind(2)
    return conditions, rain + slope.abs() < 1.1


def main():
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(3, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1), torch.nn.Sigmoid(), torch.nn.Flatten()
    )
    arrives = Module(RULES, inputs={"passable": AnyOf(ROADS)}, outputs={"arrives": ()})
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    held_out, labels = generate_batch(1000)
    for step in range(1, 301):
        conditions, passable = generate_batch(128)
        optimizer.zero_grad()
        # With probabilities of 0 and 1, the same rules compute the label.
        loss = torch.nn.functional.binary_cross_entropy(arrives(network(conditions)), arrives(passable))
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            predicted = network(held_out)
            road_accuracy = ((predicted > 0.5) == labels).float().mean().item()
            grid_accuracy = (arrives(predicted).round() == arrives(labels)).float().mean().item()
            print(
                f"step {step}: loss {loss.item():.3f}, held-out grids {grid_accuracy:.1%}, roads {road_accuracy:.1%}",
                flush=True,
            )
    return road_accuracy


if __name__ == "__main__":
    main()
