"""Every scheduler of torch's, set so that it reaches the edge of its range."""

import torch
from torch.optim import lr_scheduler as lrs

from tests import adam


def of_length(n):
    """Functions that make a scheduler whose end is after `n` steps."""
    return [
        lambda o: lrs.LambdaLR(o, lambda step: max(0.0, 1 - step / n)),
        lambda o: lrs.MultiplicativeLR(o, lambda step: 1e-30),
        lambda o: lrs.StepLR(o, n, gamma=0.0),
        lambda o: lrs.MultiStepLR(o, [1, n], gamma=1e-200),
        lambda o: lrs.ConstantLR(o, total_iters=n),
        lambda o: lrs.LinearLR(o, end_factor=0.0, total_iters=n),
        lambda o: lrs.LinearLR(o, start_factor=1.0, end_factor=0.0, total_iters=n),
        lambda o: lrs.ExponentialLR(o, 1e-20),
        lambda o: lrs.PolynomialLR(o, n, power=2.0),
        lambda o: lrs.CosineAnnealingLR(o, n),
        lambda o: lrs.CosineAnnealingWarmRestarts(o, n),
        lambda o: lrs.CyclicLR(o, 0.0, 0.01, n, base_momentum=0.0),
        lambda o: lrs.OneCycleLR(o, 0.01, n + 3),
        lambda o: lrs.OneCycleLR(o, 0.01, n + 3, anneal_strategy="linear", max_momentum=0.99),
        lambda o: lrs.ReduceLROnPlateau(o, patience=0, eps=0),
        lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o, total_iters=2), lrs.LinearLR(o, 1.0, 0.0, n)], [2]),
        lambda o: lrs.ChainedScheduler([lrs.LinearLR(o, end_factor=0.0, total_iters=n), lrs.CosineAnnealingLR(o, n)]),
    ]


def run_past_the_end(optimizer, make_scheduler, n):
    """Returns the scheduler, and every rate that a step has used."""
    scheduler, rates = make_scheduler(optimizer), []
    for step in range(2 * n + 5):
        rates.append(float(optimizer.param_groups[0]["lr"]))
        optimizer.step()
        if step < getattr(scheduler, "total_steps", step + 1):  # OneCycleLR itself raises after that
            scheduler.step(*[1.0] * isinstance(scheduler, lrs.ReduceLROnPlateau))
    return scheduler, rates


def check_all(make_optimizer, lengths=(3, 10, 13)):
    """`make_optimizer` takes parameters and hyper-parameters, and makes an AdamW."""
    kinds, rates = set(), []
    for n in lengths:
        for make_scheduler in of_length(n):
            ours, theirs = (
                make(adam.simple(), lr=1e-3, weight_decay=0.1) for make in (make_optimizer, torch.optim.AdamW)
            )
            scheduler, used = run_past_the_end(ours, make_scheduler, n)
            run_past_the_end(theirs, make_scheduler, n)
            if theirs.param_groups[0]["betas"][0] < 1:  # above that, torch's own step is meaningless
                torch.testing.assert_close(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])
            assert all(p.isfinite().all() for p in ours.param_groups[0]["params"])
            ours.load_state_dict(ours.state_dict())
            kinds.add(type(scheduler).__name__)
            rates += used
    assert kinds == set(lrs.__all__) - {"LRScheduler"}
    assert any(-1e-15 < rate < 0 for rate in rates)
    assert min(rates) < -1e-4
