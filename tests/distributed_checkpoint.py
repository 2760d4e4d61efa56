"""Moves a run through torch.distributed.checkpoint."""

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def save_and_load(folder, source, target, **how):
    """`source` and `target` are each a network and its optimizer."""
    dcp.save(dict(zip("mo", get_state_dict(*source), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(*target), strict=True)), checkpoint_id=folder, **how)
    set_state_dict(*target, model_state_dict=state["m"], optim_state_dict=state["o"])
