"""The `torch.optim.Optimizer` classes: options, steps, ask and tell, and checkpoints."""
