"""Makes CPU tensors take the code that defers copies from a CUDA device."""

import contextlib
from unittest import mock

import torch

from torch_dfo.backends.closure import backend
from torch_dfo.core import deferred


@contextlib.contextmanager
def defer_copies():
    validate_loss = backend.validate_loss

    def keep_tensor(returned):
        loss = validate_loss(returned)
        return returned.detach().reshape(()).clone() if torch.is_tensor(returned) else loss

    with (
        mock.patch.object(deferred, "is_asynchronous", lambda device: True),
        mock.patch.object(deferred, "_start_copy", lambda x: (x.cpu().clone(), mock.Mock())),
        mock.patch.object(backend, "validate_loss", keep_tensor),
    ):
        yield
