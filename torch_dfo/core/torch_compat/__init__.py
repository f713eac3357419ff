"""Every use of torch's private API, so that a new torch release breaks one package."""

from torch._ops import OpOverload

from .operators import (
    BATCH_NORMS,
    compile_with_inductor,
    copy_tensors,
    decompose_op,
    draws_random_numbers,
    find_out_of_place_op,
    find_python_binding,
    find_written_tensors,
    get_op_name,
    get_schema,
    get_storage_id,
    is_batched,
    is_plain_tensor,
    iterate_tensors,
)
from .state import (
    DispatchMode,
    FunctionMode,
    ThreadState,
    disable_autocast,
    disable_dynamo,
    find_active_ddp_group,
    find_calling_instance,
    get_global_settings,
    inference_mode,
    resolve_process_group,
)
from .threads import load_parallel_for
