// Wrappers for wgmma, Hopper's asynchronous matmul instruction, which the four warps of a warpgroup issue together.
#pragma once

#include "math/numbers.h"

namespace jax_rope::projection {

// Describes an operand in shared memory whose rows are 128 swizzled bytes. Further columns start `panel_bytes` on.
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t address, uint32_t panel_bytes) {
  constexpr uint32_t kEightRows = 8 * 128, kSwizzle128 = 1u << 30;
  const uint32_t low = (address & 0x3FFFF) / 16 | panel_bytes / 16 << 16, high = kEightRows / 16 | kSwizzle128;
  return uint64_t{high} << 32 | low;
}

__device__ __forceinline__ uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xFFFFFFFF00000000) | (static_cast<uint32_t>(descriptor) + bytes / 16);  // It never carries.
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// The compiler does not know that a wait is what makes the accumulators ready. This keeps their uses after it.
template <int kCount>
__device__ __forceinline__ void fence_registers(float (&accumulators)[kCount]) {
#pragma unroll
  for (float& value : accumulators) asm volatile("" : "+f"(value)::"memory");
}

// clang-format off
#define JAX_ROPE_FIRST_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
  "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JAX_ROPE_NEXT_64 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, " \
  "%86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, " \
  "%107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, " \
  "%125, %126, %127"
#define JAX_ROPE_ACC_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define JAX_ROPE_ACC_16(i) JAX_ROPE_ACC_4(i), JAX_ROPE_ACC_4(i + 4), JAX_ROPE_ACC_4(i + 8), JAX_ROPE_ACC_4(i + 12)
#define JAX_ROPE_ACC_64(i) \
  JAX_ROPE_ACC_16(i), JAX_ROPE_ACC_16(i + 16), JAX_ROPE_ACC_16(i + 32), JAX_ROPE_ACC_16(i + 48)
#define JAX_ROPE_WGMMA(shape, type, registers, a_and_b, flag, transposed, ...)                    \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;"                                  \
               "wgmma.mma_async.sync.aligned." shape ".f32." type "." type " {" registers "}, "   \
               a_and_b ", add, 1, 1, 0, " transposed "; }"                                        \
               : __VA_ARGS__ : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{!kKMajor}))
#define JAX_ROPE_WGMMA_128(type) \
  JAX_ROPE_WGMMA("m64n128k16", type, JAX_ROPE_FIRST_64, "%64, %65", "%66", "%67", JAX_ROPE_ACC_64(0))
#define JAX_ROPE_WGMMA_256(type)                                                                            \
  JAX_ROPE_WGMMA("m64n256k16", type, JAX_ROPE_FIRST_64 ", " JAX_ROPE_NEXT_64, "%128, %129", "%130", "%131", \
                 JAX_ROPE_ACC_64(0), JAX_ROPE_ACC_64(64))
// clang-format on

constexpr int kWgmmaK = 16;

// d = a @ b, or d += a @ b, where a is 64 by 16, and b is 16 by 2 * kCount. a is row-major, and so is b unless kKMajor.
template <DType kDType, bool kKMajor, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kCount == 64 || kCount == 128);
  if constexpr (kCount == 64 && kDType == DType::kBF16) JAX_ROPE_WGMMA_128("bf16");
  if constexpr (kCount == 64 && kDType == DType::kF16) JAX_ROPE_WGMMA_128("f16");
  if constexpr (kCount == 128 && kDType == DType::kBF16) JAX_ROPE_WGMMA_256("bf16");
  if constexpr (kCount == 128 && kDType == DType::kF16) JAX_ROPE_WGMMA_256("f16");
}

}  // namespace jax_rope::projection
