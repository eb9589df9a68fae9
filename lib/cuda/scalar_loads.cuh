// Reads single elements of any dtype. Loading and decoding are separate, so that a thread can start all its loads
// before it waits for any.
#pragma once

#include "cuda/tile.cuh"
#include "math/norm_math.h"

namespace jax_rope::cuda {

// An element of 4 or 8 bytes.
struct ScalarBits {
  uint32_t low = 0, high = 0;

  __device__ __forceinline__ void fetch(const char* data, DType dtype, uint32_t offset) {
    if (data) low = __ldg(reinterpret_cast<const uint32_t*>(data + offset));
    if (data && size_of(dtype) == 8) high = __ldg(reinterpret_cast<const uint32_t*>(data + offset) + 1);
  }

  __device__ __forceinline__ uint64_t integer(DType dtype) const {
    return decode_integer(uint64_t{high} << 32 | low, dtype);
  }

  // As an integer, for a limit within int32.
  __device__ __forceinline__ bool below(uint32_t limit) const { return (high == 0) & (low < limit); }
};

// A float of 2 or 4 bytes, loaded as the aligned 32 bits around it. The tiled kernels' operands hold an even number of
// elements, so those bits are always inside the buffer.
struct FloatBits {
  uint32_t word = 0, offset = 0;

  __device__ __forceinline__ static uint32_t word_at(const char* data, uint32_t at) {
    return __ldg(reinterpret_cast<const uint32_t*>(data + (at & ~3u)));
  }

  __device__ __forceinline__ void fetch(const char* data, uint32_t at) {
    offset = at;
    if (data) word = word_at(data, at);
  }

  __device__ __forceinline__ float value(DType dtype) const {
    const uint32_t selector = dtype == DType::kF32 ? 0x3210 : offset & 2 ? 0x3244 : 0x1044;
    const uint32_t bits = __byte_perm(word, 0, selector);  // Sixteen bits end up in the upper half.
    const float half = from_f16(bits >> 16);
    return dtype == DType::kF16 ? half : bit_cast<float>(bits);
  }
};

// One channel of a weight that all heads share. A missing weight reads as 0, and its offset is then 1.
struct Weight {
  FloatBits bits;

  __device__ __forceinline__ void fetch(const TiledNorm& norm, const Tile& tile, uint32_t channel) {
    bits.fetch(norm.weight.data, tile.offset(norm.weight.stride, 0) + channel * size_of(norm.weight.dtype));
  }

  __device__ __forceinline__ float value(const TiledNorm& norm) const {
    return bits.value(norm.weight.dtype) + norm.weight_offset;
  }
};

__device__ __forceinline__ float multiplier_of(const TiledJob& job, const Tile& tile, uint32_t token) {
  const TiledView& view = job.multiplier;
  return view.data ? job.constant_multiplier * load<float>(view.data + tile.offset(view.stride, token), view.dtype, 0)
                   : job.constant_multiplier;
}

__device__ __forceinline__ Moments<float> given_moments(const TiledNorm& norm, const Tile& tile, uint32_t token) {
  return *reinterpret_cast<const Moments<float>*>(norm.moments.data + tile.offset(norm.moments.stride, token));
}

}  // namespace jax_rope::cuda
