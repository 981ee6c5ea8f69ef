#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include "warploom/version.h"

TVM_FFI_DLL_EXPORT_TYPED_FUNC(version, [] { return tvm::ffi::String(warploom::version()); });
