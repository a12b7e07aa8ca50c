"""Imported by a warm worker while it waits: the steps of a job that are slow the first time."""

import hmac  # noqa: F401
import multiprocessing.queues
import multiprocessing.synchronize  # noqa: F401

import numpy as np
import torch

import nbsafe.loader.worker.job  # noqa: F401
from nbsafe.state.process_settings import ProcessState

torch.set_num_threads(1)
torch.manual_seed(0)
np.random.seed(0)
torch.utils.data.default_collate([(torch.zeros(1), 0)])
ProcessState.capture()
# glibc returns every freed block above 128 KB to the system until it has seen a larger one freed, which makes each
# image cost its page faults again. A stock worker has seen one: its dataset's pickle.
bytes(16 << 20)
