"""GRU-D inside your own model: learn to forecast a gappy signal, then follow one live."""

import torch
from torch import nn

import pytsm


class Forecaster(nn.Module):
    """Predicts every variable's value one time unit after each step."""

    def __init__(self, variables: int) -> None:
        super().__init__()
        self.grud = pytsm.nn.GRUD(variables, 32)
        self.head = nn.Linear(32, variables)

    def forward(self, x, times, state=None):
        output, state = self.grud(x, times, state=state)
        return self.head(output), state


def waves(rows, steps):
    """Three phases of a wave at irregular times with 60% missing, and their values a unit later."""
    times = (0.4 * torch.rand(rows, steps)).cumsum(1)
    angles = times[..., None] + 6.28 * torch.rand(rows, 1, 1) + torch.tensor([0.0, 1.0, 2.0])
    x = angles.sin().masked_fill(torch.rand(rows, steps, 3) < 0.6, torch.nan)
    return x, times, (angles + 1).sin()


torch.manual_seed(0)
model = Forecaster(3)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(300):
    x, times, future = waves(32, 50)
    loss = nn.functional.mse_loss(model(x, times)[0], future)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

x, times, future = waves(1, 200)
state, errors = None, []
with torch.no_grad():
    for step in range(200):  # one reading at a time
        forecast, state = model(x[:, step, None], times[:, step, None], state)
        errors.append((forecast[:, 0] - future[:, step]).abs().mean())
print(f"mean error of the live forecast: {torch.stack(errors).mean():.2f} (amplitude 1)")
