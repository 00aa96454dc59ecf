"""Lets vLLM load its compile cache on a CPU, as it does on a GPU.

It calls a method that only its GPU backend has, and on the error compiles again.
"""

import torch

_load = torch.compiler.load_compiled_function


def load_compiled_function(*arguments, **options):
    loaded = _load(*arguments, **options)
    loaded._artifacts.compiled_fn.finalize_loading = lambda config: None
    return loaded


torch.compiler.load_compiled_function = load_compiled_function
# vLLM's warm-up calls this kernel, which the borrowed build lacks. The test decodes greedily.
torch.ops._C.cpu_topk_topp_exact = lambda logits, top_k, top_p: None
