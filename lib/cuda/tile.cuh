// What one thread of a tiled kernel works on: its tile, its job, its lane and its fragment of each head.
// `plan/rotate/launch.h` defines the terms.
#pragma once

#include "cuda/vector.cuh"
#include "plan/rotate/launch.h"

namespace jax_rope::cuda {

extern __shared__ float4 shared_memory[];

struct Tile {
  Index3 first;
  uint32_t tokens, head_tile;

  // Along dimension 0, `index` counts tiles.
  __device__ __forceinline__ Tile(const Launch& launch, Index3 index, uint32_t head_tile)
      : first(index), head_tile(head_tile) {
    first.along[0] *= launch.tile_tokens;
    tokens = min(launch.tile_tokens, launch.extent - first.along[0]);
  }

  __device__ __forceinline__ uint32_t offset(const Index3& stride, uint32_t token) const {
    return Index3{{first.along[0] + token, first.along[1], first.along[2]}}.dot(stride);
  }
};

// For a value on which a warp's threads agree. The shuffle proves that to the compiler, which then uses uniform
// registers, emits no code for divergence, and does not recompute the value at every use.
__device__ __forceinline__ uint32_t warp_uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

// Keeps a value in a register. The compiler would otherwise recompute it at every use, from slow constant loads.
__device__ __forceinline__ uint32_t in_register(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ uint32_t job_of_thread(const Launch& launch) {
  const uint32_t* starts = launch.job_starts;
  return (threadIdx.x >= starts[1]) + (threadIdx.x >= starts[2]) + (threadIdx.x >= starts[3]);
}

struct Lane {
  uint32_t token, head_index;  // Within the tile.
  uint32_t a, b;               // Its two vectors, within a head.
  uint32_t linear_offset;      // For prefetches: where its vectors would start if the lanes were in memory order.
  uint32_t coefficients;       // Where the coefficients of `a` are, in vectors within a row.
  bool is_first, in_span, has_a, has_b;

  Lane() = default;

  __device__ __forceinline__ Lane(const Launch& launch, const TiledJob& job) {
    token = threadIdx.x - job.first_thread;
    const uint32_t lane = job.lanes.divmod(token), rest = lane - job.span_lanes;
    head_index = job.parallel_heads.divmod(token);
    const uint32_t span_start = job.span_start, rest_start = job.rest_start;
    const uint32_t rest_lanes = job.rest_lanes, rest_vectors = job.rest_vectors;
    const uint32_t in_span_a = lane + launch.distance.divide(lane) * launch.distance.value;
    is_first = lane == 0;
    in_span = lane < job.span_lanes;
    linear_offset = 2 * lane + (rest_vectors ? 0 : span_start);
    has_a = in_span | (rest < rest_lanes);
    has_b = in_span | (rest + rest_lanes < rest_vectors);
    a = in_span ? span_start + in_span_a : rest_start + rest;
    b = a + (in_span ? launch.distance.value : has_b ? rest_lanes : 0);  // A lone vector is simply read twice.
    coefficients = job.first_coefficient + (in_span ? in_span_a : lane + job.span_lanes);
  }
};

// A thread's head `i` of `count`.
struct ThreadHead : Head {
  bool exists;

  __device__ __forceinline__ ThreadHead(const TiledJob& job, const Tile& tile, const Lane& lane, int i, int count) {
    number = (tile.head_tile * count + i) * job.parallel_heads.value + lane.head_index;
    group = job.heads_in_group.divide(number);
    exists = (i < count) & (number < job.heads) & lane.has_a & (lane.token < tile.tokens);
  }
};

// A fragment is what one thread holds of one head.
template <class Vec>
struct Fragment {
  Vec a = {}, b = {};

  __device__ __forceinline__ void load(const char* data, uint32_t head, const Lane& lane) {
    a.load(data, head + lane.a);
    b.load(data, head + lane.b);
  }

  __device__ __forceinline__ void store(char* data, uint32_t head, const Lane& lane) const {
    a.store(data, head + lane.a);
    if (lane.has_b) b.store(data, head + lane.b);
  }
};

// A fragment in float32.
template <int kSize>
struct FloatFragment {
  static constexpr int kWords = kSize / 2;
  float2 a[kWords] = {}, b[kWords] = {};

  FloatFragment() = default;

  template <class Vec>
  __device__ __forceinline__ explicit FloatFragment(const Fragment<Vec>& fragment) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) a[w] = fragment.a.words[w].unpack(), b[w] = fragment.b.words[w].unpack();
  }

  template <class Vec>
  __device__ __forceinline__ Fragment<Vec> cast() const {
    Fragment<Vec> fragment;
#pragma unroll
    for (int w = 0; w < kWords; ++w) fragment.a.words[w].pack(a[w]), fragment.b.words[w].pack(b[w]);
    return fragment;
  }

  // Calls `body` with each channel, and with the same channel of the others.
  template <class Body, class... Others>
  __device__ __forceinline__ void each(const Body& body, Others&&... others) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      body(a[w].x, others.a[w].x...), body(a[w].y, others.a[w].y...);
      body(b[w].x, others.b[w].x...), body(b[w].y, others.b[w].y...);
    }
  }

  // Adds up `term` of the channels that the lane really has.
  template <class Term, class... Others>
  __device__ __forceinline__ float sum(const Lane& lane, const Term& term, const Others&... others) const {
    float first = 0, second = 0;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      first = first + term(a[w].x, others.a[w].x...) + term(a[w].y, others.a[w].y...);
      second = second + term(b[w].x, others.b[w].x...) + term(b[w].y, others.b[w].y...);
    }
    return lane.has_b ? first + second : first;
  }
};

}  // namespace jax_rope::cuda
