// Reads small operands of any dtype in two steps, so that a thread starts all its loads before it waits for any.
#pragma once

#include "cuda/tile.cuh"

namespace jax_rope::cuda {

// An element of 4 or 8 bytes.
struct Wide {
  uint32_t low = 0, high = 0;

  __device__ __forceinline__ void fetch(const char* data, DType dtype, uint32_t offset) {
    if (data) low = __ldg(reinterpret_cast<const uint32_t*>(data + offset));
    if (data && size_of(dtype) == 8) high = __ldg(reinterpret_cast<const uint32_t*>(data + offset) + 1);
  }

  __device__ __forceinline__ double value(DType dtype) const { return decode_wide(uint64_t{high} << 32 | low, dtype); }

  // As an integer, for a limit within int32.
  __device__ __forceinline__ bool below(uint32_t limit) const { return (high == 0) & (low < limit); }
};

// A float of 2 or 4 bytes. Rows hold an even number, so the aligned word around one is always inside the buffer.
struct Narrow {
  uint32_t word = 0, offset = 0;

  __device__ __forceinline__ void fetch(const char* data, uint32_t at) {
    offset = at;
    if (data) word = __ldg(reinterpret_cast<const uint32_t*>(data + (at & ~3u)));
  }

  __device__ __forceinline__ float value(DType dtype) const {
    const uint32_t selector = dtype == DType::kF32 ? 0x3210 : offset & 2 ? 0x3244 : 0x1044;
    const uint32_t bits = __byte_perm(word, 0, selector);  // Sixteen bits end up in the upper half.
    const float half = from_f16(bits >> 16);
    return dtype == DType::kF16 ? half : bit_cast<float>(bits);
  }
};

// A missing weight reads as 0, and its stream's offset is then 1.
struct Weight {
  Narrow bits;

  __device__ __forceinline__ void fetch(const Stream& stream, const Tile& tile, uint32_t channel) {
    bits.fetch(stream.weight.data, tile.offset(stream.weight.stride, 0) + channel * size_of(stream.weight.dtype));
  }

  __device__ __forceinline__ float value(const Stream& stream) const {
    return bits.value(stream.weight.dtype) + stream.weight_offset;
  }
};

}  // namespace jax_rope::cuda
