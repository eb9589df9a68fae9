// The FFI handlers. Each backend defines them in its own module, which keeps them hidden from the other.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* JaxRopeRotate(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxRopePackedPositions(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxRopeGridPositions(XLA_FFI_CallFrame* frame);
