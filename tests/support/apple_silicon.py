"""Emulates what LLVM reports on Apple silicon, and prints the assembly of two kernel operations.

It needs its own process, since Numba creates one code generator. The code is never executed.
"""

import sys

from llvmlite import binding

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.get_process_triple = lambda: "arm64-apple-darwin24.0.0"
binding.get_host_cpu_name = lambda: "generic"  # this name implies no features
binding.get_host_cpu_features = binding.targets.FeatureMap

from llvmlite import ir  # noqa: E402
from numba.core.registry import cpu_target  # noqa: E402

if "--initialize-numba-first" in sys.argv:
    cpu_target.target_context.codegen()

from tokentiming.backends.cpu.codegen.vectors import FLOAT, I16, I32, Value  # noqa: E402
from tokentiming.backends.cpu.matmul import dot_products  # noqa: E402
from tokentiming.checkpoints.tensors import F16  # noqa: E402

codegen = cpu_target.target_context.codegen()
module = codegen._create_empty_module("kernels")


def emit_function(name, return_type, argument_types, operation):
    vector_types = [ir.VectorType(element, 4) for element in (return_type, *argument_types)]
    function = ir.Function(module, ir.FunctionType(vector_types[0], vector_types[1:]), name)
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(operation(*(Value(builder, argument) for argument in function.args)).raw)


emit_function("dot_product", I32, [I32] * 3, dot_products.add_quad_products)
emit_function("widen_float16", FLOAT, [I16], lambda value: value.to_float32(F16))
print(codegen._tm.emit_assembly(binding.parse_assembly(str(module))))
