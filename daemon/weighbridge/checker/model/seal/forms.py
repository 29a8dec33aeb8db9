"""A tensor's dtype, shape and strides. Layers repeat them, so what follows from them alone is worked out once."""

import functools

import torch

Form = tuple[torch.dtype, torch.Size, tuple[int, ...]]

MOST_FORMS = 256
"""How many such results are kept, of each kind."""
NO_DIGITS = str.maketrans("", "", "0123456789")
"""Makes a name the same in each layer."""


def form_of(tensor: torch.Tensor) -> Form:
    return tensor.dtype, tensor.shape, tensor.stride()


def blank(form: Form) -> torch.Tensor:
    """A tensor of that form, with no memory."""
    return torch.empty_strided(form[1], form[2], dtype=form[0], device="meta")


@functools.lru_cache(maxsize=MOST_FORMS)
def span_of(form: Form) -> int:
    """The bytes from the first element to the end of the last."""
    return blank(form).untyped_storage().nbytes()
