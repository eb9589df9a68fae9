// A thread's place in a launch: its tile, its job, its lane and its heads.
#pragma once

#include "cuda/vector.cuh"
#include "plan/rotate/launch.h"

namespace jax_rope::cuda {

extern __shared__ float4 shared_memory[];

// Calls `body` with a value of the shape's vector type, and its features as a constant.
template <const auto& kBuilds, size_t kNumber = 0, class Body>
void with_build(const KernelShape& shape, const Body& body) {
  if constexpr (kNumber < std::size(kBuilds)) {
    if (shape.features != kBuilds[kNumber].features) return with_build<kBuilds, kNumber + 1>(shape, body);
    with_vector(shape.dtype, shape.vector_bytes, [&](auto vector) {
      if constexpr (decltype(vector)::kBytes >= kBuilds[kNumber].narrowest_vector) {
        body(vector, std::integral_constant<Features, kBuilds[kNumber].features>{});
      }
    });
  }
}

struct Tile {
  Index first;
  uint32_t tokens, head_tile;

  // Along dimension 0, `place` counts tiles.
  __device__ __forceinline__ Tile(const Launch& launch, Index place, uint32_t head_tile)
      : first(place), head_tile(head_tile) {
    first.along[0] *= launch.tile_tokens;
    tokens = min(launch.tile_tokens, launch.extent - first.along[0]);
  }

  __device__ __forceinline__ uint32_t offset(const Index& stride, uint32_t token) const {
    return Index{{first.along[0] + token, first.along[1], first.along[2]}}.dot(stride);
  }
};

// For a value on which a warp's threads agree. The shuffle shows the compiler that they do, so it uses uniform
// registers and spares branches the bookkeeping of divergence. Nor does it work the value out again at every use.
__device__ __forceinline__ uint32_t uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

// Keeps a value in a register. The compiler would otherwise work it out again at every use, from slow sources.
__device__ __forceinline__ uint32_t pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ uint32_t job_of_thread(const Launch& launch) {
  const uint32_t* starts = launch.job_starts;
  return (threadIdx.x >= starts[1]) + (threadIdx.x >= starts[2]) + (threadIdx.x >= starts[3]);
}

struct Lane {
  uint32_t token, head_row;  // Within the tile.
  uint32_t a, b;             // Its two vectors, within a head.
  uint32_t in_order;         // Where its vectors would start, if lanes took them two by two in memory order.
  uint32_t coefficients;     // Where the first's are, within a row of them.
  bool is_first, in_span, has_a, has_b;

  Lane() = default;

  __device__ __forceinline__ Lane(const Launch& launch, const TiledJob& job) {
    token = threadIdx.x - job.first_thread;
    const uint32_t lane = job.lanes.take(token), other = lane - job.span_lanes;
    head_row = job.head_rows.take(token);
    const uint32_t span_start = job.span_start, other_start = job.other_start;
    const uint32_t other_lanes = job.other_lanes, other_vectors = job.other_vectors;
    const uint32_t in_span_a = lane + launch.distance.divide(lane) * launch.distance.value;
    is_first = lane == 0;
    in_span = lane < job.span_lanes;
    in_order = 2 * lane + (other_vectors ? 0 : span_start);
    has_a = in_span | (other < other_lanes);
    has_b = in_span | (other + other_lanes < other_vectors);
    a = in_span ? span_start + in_span_a : other_start + other;
    b = a + (in_span ? launch.distance.value : has_b ? other_lanes : 0);  // A lone vector is simply read twice.
    coefficients = job.first_coefficient + (in_span ? in_span_a : lane + job.span_lanes);
  }
};

// A thread's head `i` of `count`.
struct OwnHead : Head {
  bool exists;

  OwnHead() = default;

  __device__ __forceinline__ OwnHead(const TiledJob& job, const Tile& tile, const Lane& lane, int i, int count) {
    number = (tile.head_tile * count + i) * job.head_rows.value + lane.head_row;
    group = job.heads_in_group.divide(number);
    exists = (i < count) & (number < job.heads) & lane.has_a & (lane.token < tile.tokens);
  }
};

// What a thread holds of one head.
template <class Vec>
struct Share {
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

// The same, widened.
template <int kSize>
struct Floats {
  static constexpr int kWords = kSize / 2;
  float2 a[kWords] = {}, b[kWords] = {};

  Floats() = default;

  template <class Vec>
  __device__ __forceinline__ explicit Floats(const Share<Vec>& share) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) a[w] = share.a.words[w].unpack(), b[w] = share.b.words[w].unpack();
  }

  template <class Vec>
  __device__ __forceinline__ Share<Vec> narrowed() const {
    Share<Vec> share;
#pragma unroll
    for (int w = 0; w < kWords; ++w) share.a.words[w].pack(a[w]), share.b.words[w].pack(b[w]);
    return share;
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
